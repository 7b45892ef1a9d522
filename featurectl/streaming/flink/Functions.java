package featurectl;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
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

    /** The state of compiler/aggregates/decay.py. */
    public static final class Total {
        public long halfLife;
        public long newest;
        public double total;
    }

    public static final class Decayed extends AggregateFunction<Double, Total> {
        @Override
        public Total createAccumulator() {
            return new Total();
        }

        public void accumulate(Total state, Long halfLife, Long time, Double total) {
            if (halfLife == null || halfLife == 0) {
                return;
            }
            long before = state.halfLife == 0 ? time : state.newest;
            double weight = Math.pow(2, -Math.abs(time - before) / (double) halfLife);
            state.total = time >= before ? state.total * weight + total : state.total + total * weight;
            state.newest = Math.max(time, before);
            state.halfLife = halfLife;
        }

        public void merge(Total state, Iterable<Total> others) {
            for (Total other : others) {
                accumulate(state, other.halfLife, other.newest, other.total);
            }
        }

        @Override
        public Double getValue(Total state) {
            return state.total;
        }
    }

    // The rest is the twin of kernels/tables/. compiler/aggregates/contract.py describes a table and its bytes.

    public static final class FloatRank extends ScalarFunction {
        public Long eval(Double value) {
            return value == null ? null : (value < 0 ? -1 : 1) * Double.doubleToRawLongBits(Math.abs(value));
        }
    }

    public static final class TextRank extends ScalarFunction {
        public Long eval(String text) {
            return text == null ? null : ByteBuffer.wrap(Arrays.copyOf(utf8(text), 8)).getLong() ^ Long.MIN_VALUE;
        }
    }

    public static final class TextHash extends ScalarFunction {
        public Long eval(String text) {
            if (text == null) {
                return null;
            }
            long hash = 0xcbf29ce484222325L;
            for (byte one : utf8(text)) {
                hash = (hash ^ (one & 0xff)) * 0x100000001b3L;
            }
            return hash;
        }
    }

    public static final class Hash extends ScalarFunction {
        public Long eval(Long value) {
            if (value == null) {
                return null;
            }
            long mixed = value + 0x9e3779b97f4a7c15L;
            mixed = (mixed ^ mixed >>> 30) * 0xbf58476d1ce4e5b9L;
            mixed = (mixed ^ mixed >>> 27) * 0x94d049bb133111ebL;
            return mixed ^ mixed >>> 31;
        }
    }

    public static final class Entry extends ScalarFunction {
        public byte[] eval(Long[] slots, String text) {
            long[] plain = new long[slots.length];
            Arrays.setAll(plain, i -> slots[i] == null ? 0 : slots[i]);
            return pack(List.of(new Item(plain, text == null ? null : utf8(text))));
        }
    }

    public static final class VectorEntry extends ScalarFunction {
        public byte[] eval(Float[] vector) {
            if (vector == null) {
                return null;
            }
            long[] slots = new long[2 + vector.length];
            Arrays.setAll(slots, i -> i < 2 ? i : Double.doubleToRawLongBits(vector[i - 2]));
            return pack(List.of(new Item(slots, null)));
        }
    }

    /** Tables that are yet to be merged, which is far quicker for many at once. */
    public static final class Pile {
        public String options;
        public List<byte[]> tables = new ArrayList<>();
    }

    public static final class Table extends AggregateFunction<byte[], Pile> {
        @Override
        public Pile createAccumulator() {
            return new Pile();
        }

        public void accumulate(Pile pile, byte[] table, String options) {
            if (table != null) {
                pile.options = options;
                pile.tables.add(table);
                if (pile.tables.size() > 1024) {
                    getValue(pile);
                }
            }
        }

        public void merge(Pile pile, Iterable<Pile> others) {
            for (Pile other : others) {
                other.tables.forEach(table -> accumulate(pile, table, other.options));
            }
        }

        @Override
        public byte[] getValue(Pile pile) {
            if (pile.tables.size() > 1) {
                pile.tables = new ArrayList<>(List.of(pack(Options.of(pile.options).merge(pile.tables))));
            }
            return pile.tables.isEmpty() ? null : pile.tables.get(0);
        }
    }

    private record Item(long[] slots, byte[] text) {}

    private record Options(int cap, int width, int rule, int sign, boolean distinct, boolean spills, boolean hasText) {
        static final int SUM = 1, BYTE_MAX = 2, ORDER = 3;

        static Options of(String text) {
            int[] n = Arrays.stream(text.split(" ")).mapToInt(Integer::parseInt).toArray();
            return new Options(n[0], n[1], n[2], n[3], n[4] != 0, n[5] != 0, n[6] != 0);
        }

        List<Item> merge(List<byte[]> tables) {
            List<Item> all = new ArrayList<>();
            tables.forEach(table -> unpack(table, all));
            all.sort(this::compare);
            List<Item> kept = new ArrayList<>();
            Set<Object> seen = new HashSet<>();
            for (Item item : all) {
                Item last = kept.isEmpty() ? null : kept.get(kept.size() - 1);
                if (last != null && (compare(last, item) == 0 || (spills && kept.size() == cap))) {
                    combine(last.slots, item.slots);
                } else if (kept.size() == cap) {
                    break;
                } else if (!distinct || seen.add(hasText ? ByteBuffer.wrap(item.text) : item.slots[2])) {
                    kept.add(item);
                }
            }
            return kept;
        }

        int compare(Item a, Item b) {
            int order = Long.compare(a.slots[0], b.slots[0]);
            if (order == 0 && rule == ORDER) {
                order = Long.compare(a.slots[1], b.slots[1]);
            } else if (order == 0 && hasText) {
                order = Arrays.compareUnsigned(a.text, b.text);
            }
            return order * sign;
        }

        void combine(long[] into, long[] other) {
            if (rule == SUM) {
                into[1] += other[1];
                for (int i = 2; i < width && !hasText; i++) {
                    double total = Double.longBitsToDouble(into[i]) + Double.longBitsToDouble(other[i]);
                    into[i] = Double.doubleToRawLongBits(total);
                }
            }
            for (long mask = 0x7f; rule == BYTE_MAX && mask != 0; mask <<= 8) {
                into[1] = into[1] & ~mask | Math.max(into[1] & mask, other[1] & mask);
            }
        }

        void unpack(byte[] table, List<Item> into) {
            ByteBuffer bytes = ByteBuffer.wrap(table).order(ByteOrder.LITTLE_ENDIAN);
            for (long left = bytes.getLong(); left > 0; left--) {
                long[] slots = new long[width];
                Arrays.setAll(slots, i -> bytes.getLong());
                int start = hasText ? (int) (slots[2] >> 24) : 0;
                byte[] text = hasText ? Arrays.copyOfRange(table, start, start + (int) (slots[2] & 0xffffff)) : null;
                into.add(new Item(slots, text));
            }
        }
    }

    private static byte[] pack(List<Item> items) {
        int tail = 8 + 8 * items.size() * items.get(0).slots.length;
        int texts = items.stream().mapToInt(item -> item.text == null ? 0 : item.text.length).sum();
        ByteBuffer bytes = ByteBuffer.allocate(tail + texts).order(ByteOrder.LITTLE_ENDIAN).putLong(items.size());
        for (Item item : items) {
            if (item.text != null) {
                item.slots[2] = (long) tail << 24 | item.text.length;
                bytes.put(tail, item.text);
                tail += item.text.length;
            }
            for (long slot : item.slots) {
                bytes.putLong(slot);
            }
        }
        return bytes.array();
    }

    private static byte[] utf8(String text) {
        return text.getBytes(StandardCharsets.UTF_8);
    }
}
