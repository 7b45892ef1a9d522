package featurectl;

import java.util.Arrays;
import java.util.Map;
import org.apache.flink.kafka.shaded.org.apache.kafka.clients.producer.Partitioner;
import org.apache.flink.kafka.shaded.org.apache.kafka.common.Cluster;
import org.apache.flink.kafka.shaded.org.apache.kafka.common.utils.Utils;
import org.apache.flink.table.functions.AggregateFunction;
import org.apache.flink.table.functions.ScalarFunction;

/** The little that Flink SQL cannot express. */
public final class Functions {
    private Functions() {}

    public static final class Dot extends ScalarFunction {
        public Double eval(Float[] left, Float[] right) {
            if (left == null || right == null) {
                return null;
            }
            double total = 0;
            for (int i = 0; i < left.length; i++) {
                total += (double) left[i] * right[i];
            }
            return total;
        }
    }

    /** SQL's MOD takes exact numbers only. */
    public static final class Remainder extends ScalarFunction {
        public Double eval(Double left, Double right) {
            return left == null || right == null ? null : left % right;
        }
    }

    /** Sends all of an entity's tiles to one partition, so that no two writers contend for its row. */
    public static final class ByEntity implements Partitioner {
        @Override
        public int partition(String topic, Object key, byte[] json, Object value, byte[] tile, Cluster cluster) {
            int end = json.length - 1;
            while (json[end] != ',') { // The key's last field is the tile's start.
                end--;
            }
            return Utils.toPositive(Utils.murmur2(Arrays.copyOf(json, end))) % cluster.partitionCountForTopic(topic);
        }

        @Override
        public void configure(Map<String, ?> options) {}

        @Override
        public void close() {}
    }

    /** The state of compiler/aggregates/spread.py. */
    public static final class State {
        public long count;
        public double origin;
        public double mean;
        public double squares;
    }

    /** Merges such states. Flink's own variance cannot start from a seed tile. */
    public static final class Moments extends AggregateFunction<Double[], State> {
        @Override
        public State createAccumulator() {
            return new State();
        }

        public void accumulate(State state, Long count, Double origin, Double mean, Double squares) {
            if (count == null || count == 0) {
                return;
            }
            if (state.count == 0) {
                state.origin = origin;
            }
            long total = state.count + count;
            double gap = (origin - state.origin) + (mean - state.mean);
            double shift = gap * ((double) count / total);
            state.squares += squares + gap * shift * state.count;
            state.mean += shift;
            state.count = total;
        }

        public void merge(State state, Iterable<State> others) {
            for (State other : others) {
                accumulate(state, other.count, other.origin, other.mean, other.squares);
            }
        }

        @Override
        public Double[] getValue(State state) {
            return new Double[] {state.origin, state.mean, state.squares};
        }
    }
}
