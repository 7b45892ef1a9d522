package featurectl;

import java.nio.ByteBuffer;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.apache.flink.table.api.dataview.MapView;

/**
 * The members of one tile, in a tree that branches on the bits of their hashes.
 *
 * <p>A leaf has the partial of each of its members, and any other node has the merged partial of each of its children.
 * A change merges again the nodes on its path and no others, so its cost grows with the logarithm of the tile's size,
 * and nothing is ever subtracted. The caller keeps the root, which is the whole tree of a small tile.
 */
final class MemberTree {
    private static final int LEAF_MEMBERS = 16;
    private static final int LEVEL_BITS = 3;
    private static final int DEEPEST = 20;
    /** A node's path is this bit, followed by the branch that is taken at each level. */
    private static final long ROOT = 1;

    private final MapView<Long, byte[]> nodes;
    private final Primitives primitives;

    MemberTree(MapView<Long, byte[]> nodes, Primitives primitives) {
        this.nodes = nodes;
        this.primitives = primitives;
    }

    /** Names a member within a leaf. Within any other node, its `place` is a branch. */
    record Id(long changed, long place) {
        int branch(int depth) {
            long hash = Functions.mix(Functions.mix(changed) + place);
            return (int) (hash >>> (depth * LEVEL_BITS)) & ((1 << LEVEL_BITS) - 1);
        }
    }

    /** A node's bytes, and the partial of all the members under it. Both are null if it has none. */
    record Updated(byte[] node, byte[] partial) {}

    /** Gives these members new partials, and removes those whose partial is null. An empty tree's root is null. */
    Updated update(byte[] root, Map<Id, byte[]> changes) throws Exception {
        return update(Node.of(root), ROOT, 0, changes);
    }

    private Updated update(Node node, long path, int depth, Map<Id, byte[]> changes) throws Exception {
        if (node.isLeaf) {
            changes.forEach(node::set);
            if (node.partials.size() > LEAF_MEMBERS && depth < DEEPEST) {
                return update(new Node(false, new LinkedHashMap<>()), path, depth, node.partials);
            }
        } else {
            for (Map.Entry<Integer, Map<Id, byte[]>> part : byBranch(changes, depth).entrySet()) {
                updateChild(node, path, depth, part.getKey(), part.getValue());
            }
        }
        if (node.partials.isEmpty()) {
            return new Updated(null, null);
        }
        return new Updated(node.bytes(), primitives.merge(List.copyOf(node.partials.values())));
    }

    private void updateChild(Node node, long path, int depth, int branch, Map<Id, byte[]> changes) throws Exception {
        Id id = new Id(0, branch);
        long childPath = path << LEVEL_BITS | branch;
        byte[] stored = null;
        if (node.partials.containsKey(id)) {
            stored = nodes.get(childPath);
            if (stored == null) {
                throw new IllegalStateException("Flink's state has lost some of a tile's rows");
            }
        }
        Updated child = update(Node.of(stored), childPath, depth + 1, changes);
        if (child.node == null) {
            nodes.remove(childPath);
        } else {
            nodes.put(childPath, child.node);
        }
        node.set(id, child.partial);
    }

    private static Map<Integer, Map<Id, byte[]>> byBranch(Map<Id, byte[]> changes, int depth) {
        Map<Integer, Map<Id, byte[]>> parts = new HashMap<>();
        changes.forEach(
            (id, partial) -> parts.computeIfAbsent(id.branch(depth), branch -> new HashMap<>()).put(id, partial));
        return parts;
    }

    /** Its bytes say whether it is a leaf, and then have each id, with the length of its partial and the partial. */
    private record Node(boolean isLeaf, Map<Id, byte[]> partials) {
        private static final int ENTRY_HEADER = 2 * Long.BYTES + Integer.BYTES;

        static Node of(byte[] stored) {
            Map<Id, byte[]> partials = new LinkedHashMap<>();
            if (stored == null) {
                return new Node(true, partials);
            }
            ByteBuffer bytes = ByteBuffer.wrap(stored);
            boolean isLeaf = bytes.get() != 0;
            while (bytes.hasRemaining()) {
                Id id = new Id(bytes.getLong(), bytes.getLong());
                byte[] partial = new byte[bytes.getInt()];
                bytes.get(partial);
                partials.put(id, partial);
            }
            return new Node(isLeaf, partials);
        }

        void set(Id id, byte[] partial) {
            if (partial == null) {
                partials.remove(id);
            } else {
                partials.put(id, partial);
            }
        }

        byte[] bytes() {
            int size = 1;
            for (byte[] partial : partials.values()) {
                size += ENTRY_HEADER + partial.length;
            }
            ByteBuffer bytes = ByteBuffer.allocate(size).put((byte) (isLeaf ? 1 : 0));
            partials.forEach((id, partial) -> {
                bytes.putLong(id.changed).putLong(id.place);
                bytes.putInt(partial.length).put(partial);
            });
            return bytes.array();
        }
    }
}
