import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.util.Properties;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/** Runs Debezium's embedded engine, and sends the key and the value of each of its records to Kafka unchanged. */
public class Debezium {
    public static void main(String[] arguments) throws Exception {
        var connector = new Properties();
        connector.load(new FileReader(arguments[0]));
        var kafka = new Properties();
        kafka.put("bootstrap.servers", arguments[1]);
        var producer = new KafkaProducer<>(kafka, new StringSerializer(), new StringSerializer());
        DebeziumEngine.create(Json.class)
                .using(connector)
                .notifying((records, committer) -> {
                    for (var record : records) {
                        producer.send(new ProducerRecord<>(record.destination(), record.key(), record.value()));
                    }
                    producer.flush();
                    for (var record : records) {
                        committer.markProcessed(record);
                    }
                    committer.markBatchFinished();
                })
                .build()
                .run();
    }
}
