from hypothesis import given
from hypothesis import strategies as st

from logitd._native import Tree
from tests.support.engine import ids

paths = st.lists(st.integers(0, 2), min_size=1, max_size=8)
extensions = st.tuples(paths, st.integers(0, 8), st.sampled_from([0, 0, 1, 3, 2**32, 2**62 - 1]))
batches = st.lists(st.lists(extensions, max_size=4), max_size=12)


@given(batches, st.integers(1, 20))
def test_a_slot_always_holds_the_prefix_that_was_last_put_there(batches, capacity):
    tree, contents = Tree(capacity), {}
    for batch in batches:
        held = set()
        for path, limit, namespace in batch:
            prefixes = [(namespace, *path[: i + 1]) for i in range(len(path))]
            known = sum(prefix in contents.values() for prefix in prefixes)
            slots, cached = tree.extend(ids(path), limit, namespace)
            slots = slots.tolist()
            assert cached == known
            assert [contents[slot] for slot in slots[:cached]] == prefixes[:cached]
            assert not held & set(slots[cached:])
            held |= set(slots)
            assert len(slots) == min(len(path), cached + limit) or len(held) == capacity
            contents.update(zip(slots, prefixes, strict=False))
            assert (tree.held, tree.size) == (len(held), len(contents))
            tree.check()
        tree.release()


def test_the_leaf_unused_for_longest_goes_first():
    tree = Tree(5)
    for path in [1, 2, 3], [1, 4, 5], [1, 2, 3], [6]:
        tree.extend(ids(path), 9)
        tree.release()
    assert [tree.extend(ids(path), 0)[1] for path in ([1, 2, 3], [1, 4, 5], [6])] == [3, 2, 1]


def test_a_path_that_does_not_fit_is_not_held():
    tree = Tree(9)
    tree.extend(ids([1, 2, 3]), 9)
    tree.release()
    assert (tree.admit(ids([1, 2, 3, 4]), 3), tree.held) == ((4, 1), 0)
    assert (tree.admit(ids([1, 2, 3, 4]), 4), tree.held) == ((4, 1), 3)
    assert tree.admit(ids([1, 2, 7]), 4) == (1, 1)
