package featurectl;

import java.io.IOException;
import java.lang.reflect.Method;
import java.math.BigDecimal;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.apache.flink.api.common.ExecutionConfig;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeutils.TypeSerializer;
import org.apache.flink.core.memory.DataInputDeserializer;
import org.apache.flink.core.memory.DataOutputSerializer;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.catalog.DataTypeFactory;
import org.apache.flink.table.functions.AggregateFunction;
import org.apache.flink.table.types.DataType;
import org.apache.flink.table.types.logical.DecimalType;

/**
 * The calls of SQL aggregates in a series' `sql_merge`, computed outside a GROUP BY so that they can be computed again.
 *
 * <p>A partial is the accumulators of all the calls, end to end. An instance is for one thread.
 */
final class Primitives {
    private final List<Primitive> calls = new ArrayList<>();
    private final DataOutputSerializer out = new DataOutputSerializer(256);

    /** The names have spaces between them. Each is SUM, MIN, MAX, or an aggregate's class in Functions.java. */
    Primitives(String names) throws ReflectiveOperationException {
        for (String name : names.split(" ")) {
            calls.add(List.of("SUM", "MIN", "MAX").contains(name) ? new BuiltIn(name) : new Own(name));
        }
    }

    /** Returns the type of each call's result, given those of all their arguments. */
    List<DataType> types(List<DataType> arguments, DataTypeFactory factory) {
        List<DataType> types = new ArrayList<>();
        int at = 0;
        for (Primitive call : calls) {
            types.add(call.type(arguments.get(at), factory));
            at += call.arity();
        }
        return types;
    }

    /** Returns the partial of one row, which has these arguments for all the calls. */
    byte[] lift(Object[] arguments) throws Exception {
        out.clear();
        int at = 0;
        for (Primitive call : calls) {
            call.lift(Arrays.copyOfRange(arguments, at, at + call.arity()), out);
            at += call.arity();
        }
        return out.getCopyOfBuffer();
    }

    /** Returns the partial of all the rows of these partials, of which there must be at least one. */
    byte[] merge(List<byte[]> partials) throws Exception {
        if (partials.size() == 1) {
            return partials.get(0);
        }
        List<DataInputDeserializer> inputs = partials.stream().map(DataInputDeserializer::new).toList();
        out.clear();
        for (Primitive call : calls) {
            call.merge(inputs, out);
        }
        return out.getCopyOfBuffer();
    }

    /** Returns each call's result. All are null if the partial is, which stands for no rows. */
    Object[] results(byte[] partial) throws Exception {
        Object[] results = new Object[calls.size()];
        if (partial != null) {
            DataInputDeserializer input = new DataInputDeserializer(partial);
            for (int i = 0; i < results.length; i++) {
                results[i] = calls.get(i).result(input);
            }
        }
        return results;
    }

    /** One call. It reads one accumulator from each input, and writes one. */
    private interface Primitive {
        int arity();

        DataType type(DataType firstArgument, DataTypeFactory factory);

        void lift(Object[] arguments, DataOutputSerializer out) throws Exception;

        void merge(List<DataInputDeserializer> inputs, DataOutputSerializer out) throws Exception;

        Object result(DataInputDeserializer input) throws Exception;
    }

    /** SQL's SUM, MIN or MAX, whose accumulator is one value after a byte that gives its kind. */
    private static final class BuiltIn implements Primitive {
        private static final int NULL = 0;
        private static final int LONG = 1;
        private static final int DOUBLE = 2;
        private static final int DECIMAL = 3;
        private static final int TEXT = 4;

        private final boolean isSum;
        private final boolean isMin;

        BuiltIn(String name) {
            isSum = name.equals("SUM");
            isMin = name.equals("MIN");
        }

        @Override
        public int arity() {
            return 1;
        }

        @Override
        public DataType type(DataType argument, DataTypeFactory factory) {
            return switch (argument.getLogicalType().getTypeRoot()) {
                case BIGINT -> DataTypes.BIGINT();
                case DOUBLE -> DataTypes.DOUBLE();
                case DECIMAL -> DataTypes.DECIMAL(38, ((DecimalType) argument.getLogicalType()).getScale());
                case CHAR, VARCHAR -> DataTypes.STRING();
                default -> throw new IllegalArgumentException(
                    "SUM, MIN and MAX take a BIGINT, DOUBLE, DECIMAL or STRING here, so cast the " + argument);
            };
        }

        @Override
        public void lift(Object[] arguments, DataOutputSerializer out) throws IOException {
            // SQL orders strings by their bytes, and Java does not.
            write(arguments[0] instanceof String text ? text.getBytes(StandardCharsets.UTF_8) : arguments[0], out);
        }

        @Override
        public void merge(List<DataInputDeserializer> inputs, DataOutputSerializer out) throws IOException {
            Object merged = null;
            for (DataInputDeserializer input : inputs) {
                Object value = read(input);
                if (value != null) {
                    merged = merged == null ? value : combine(merged, value);
                }
            }
            write(merged, out);
        }

        @Override
        public Object result(DataInputDeserializer input) throws IOException {
            Object value = read(input);
            return value instanceof byte[] text ? new String(text, StandardCharsets.UTF_8) : value;
        }

        @SuppressWarnings("unchecked")
        private Object combine(Object a, Object b) {
            if (isSum) {
                return add(a, b);
            }
            int order = a instanceof byte[] text
                ? Arrays.compareUnsigned(text, (byte[]) b)
                : ((Comparable<Object>) a).compareTo(b);
            return (order <= 0) == isMin ? a : b;
        }

        private static Object add(Object a, Object b) {
            if (a instanceof Long whole) {
                return whole + (Long) b;
            }
            if (a instanceof Double real) {
                return real + (Double) b;
            }
            return ((BigDecimal) a).add((BigDecimal) b);
        }

        private static void write(Object value, DataOutputSerializer out) throws IOException {
            if (value == null) {
                out.writeByte(NULL);
            } else if (value instanceof Long whole) {
                out.writeByte(LONG);
                out.writeLong(whole);
            } else if (value instanceof Double real) {
                out.writeByte(DOUBLE);
                out.writeDouble(real);
            } else if (value instanceof BigDecimal decimal) {
                out.writeByte(DECIMAL);
                out.writeUTF(decimal.toString());
            } else {
                out.writeByte(TEXT);
                out.writeInt(((byte[]) value).length);
                out.write((byte[]) value);
            }
        }

        private static Object read(DataInputDeserializer input) throws IOException {
            switch (input.readByte()) {
                case LONG:
                    return input.readLong();
                case DOUBLE:
                    return input.readDouble();
                case DECIMAL:
                    return new BigDecimal(input.readUTF());
                case TEXT:
                    byte[] text = new byte[input.readInt()];
                    input.readFully(text);
                    return text;
                default:
                    return null;
            }
        }
    }

    /** An aggregate of Functions.java. It is called as Flink calls it, so it needs no code of its own for this. */
    private static final class Own implements Primitive {
        private final AggregateFunction<Object, Object> function;
        private final Method accumulate;
        private final Method merge;
        private final int arity;
        private final Class<?> accumulatorClass;
        private final TypeSerializer<Object> serializer;

        @SuppressWarnings("unchecked")
        Own(String name) throws ReflectiveOperationException {
            Class<?> type = Class.forName(Functions.class.getName() + "$" + name);
            function = (AggregateFunction<Object, Object>) type.getConstructor().newInstance();
            accumulatorClass = function.createAccumulator().getClass();
            accumulate = Arrays.stream(type.getMethods())
                .filter(method -> method.getName().equals("accumulate"))
                .findFirst()
                .orElseThrow();
            arity = accumulate.getParameterCount() - 1;
            merge = type.getMethod("merge", accumulatorClass, Iterable.class);
            TypeInformation<Object> information = (TypeInformation<Object>) TypeInformation.of(accumulatorClass);
            serializer = information.createSerializer(new ExecutionConfig().getSerializerConfig());
        }

        @Override
        public int arity() {
            return arity;
        }

        @Override
        public DataType type(DataType firstArgument, DataTypeFactory factory) {
            try {
                return factory.createDataType(
                    function.getClass().getMethod("getValue", accumulatorClass).getReturnType());
            } catch (NoSuchMethodException error) {
                throw new IllegalStateException(error);
            }
        }

        @Override
        public void lift(Object[] arguments, DataOutputSerializer out) throws Exception {
            Object[] all = new Object[1 + arity];
            all[0] = function.createAccumulator();
            System.arraycopy(arguments, 0, all, 1, arity);
            accumulate.invoke(function, all);
            serializer.serialize(all[0], out);
        }

        @Override
        public void merge(List<DataInputDeserializer> inputs, DataOutputSerializer out) throws Exception {
            List<Object> others = new ArrayList<>();
            for (DataInputDeserializer input : inputs) {
                others.add(serializer.deserialize(input));
            }
            Object merged = function.createAccumulator();
            merge.invoke(function, merged, others);
            function.getValue(merged); // A function may put its work off until then, as that of tables does.
            serializer.serialize(merged, out);
        }

        @Override
        public Object result(DataInputDeserializer input) throws IOException {
            return function.getValue(serializer.deserialize(input));
        }
    }
}
