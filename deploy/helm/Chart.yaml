apiVersion: v2
name: featurectl
description: featurectl's server, workers and Flink cluster, on your own Kafka, Redis, PostgreSQL and S3.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
