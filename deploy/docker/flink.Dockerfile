# docker build -f deploy/docker/flink.Dockerfile -t featurectl-flink:0.1.0 .
# No Python runs in the cluster, and featurectl's own functions travel with each job.

FROM maven:3.9-eclipse-temurin-17 AS connector
WORKDIR /connector
RUN mvn -q -B dependency:copy -Dartifact=org.apache.flink:flink-sql-connector-kafka:5.0.0-2.2 -DoutputDirectory=.

FROM flink:2.2.1-java17
# On the cluster's own path, jobs share one copy of the connector's compiled code.
COPY --from=connector --chown=flink:flink /connector/*.jar /opt/flink/lib/
# Checkpoints go to S3, or to a volume at /checkpoints, which takes that folder's owner.
RUN mkdir /opt/flink/plugins/s3-fs-presto \
    && cp /opt/flink/opt/flink-s3-fs-presto-*.jar /opt/flink/plugins/s3-fs-presto/ \
    && install -d -o flink -g flink /checkpoints
USER 9999:9999
