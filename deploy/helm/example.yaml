# Values that turn every part on. Give the .feat files with --set-file.
settings:
  warehouse: s3://example/features
  warehouse_options: {s3.region: eu-west-1}
  kafka_servers: kafka.example:9092
  flink_options: {parallelism.default: 2}
flink:
  storage: s3://example/flink
jobs:
  skew:
    services: [checkout]
monitoring:
  enabled: true
autoscaling:
  enabled: true
  prometheusUrl: http://prometheus-operated.monitoring:9090
warmPool:
  replicas: 2
