"""Attention for packed sequences, each of which keeps its cache in pages of one pool.

A pool is [pages, heads, slots in a page, head_width]. `pages` is int64 [sequences, most pages], and
lists each sequence's pages in order, followed by -1. Joined end to end, they are its cache.
With no sequences in the table, a pool is a padded batch's cache, with one page for each row.
"""

import numpy as np
from numpy.random import Generator

from lowering.ops.cache.in_place import CACHED_ATTENTION
from lowering.ops.cpu.sequences import NO_SEQUENCES, require_table, sample_table
from lowering.ops.model.attention import ATTENTION, sample_cap
from lowering.ops.record import CPU, Case, Op, Tensor, Type, op, own
from lowering.ops.samples import normal, size
from lowering.ops.traits import EVERY_TOKEN, PER_TOKEN, Window, attention_cost, free

NO_PAGES = np.zeros((0, 0), np.int64)


def ReadPages(pool: Tensor, pages: Tensor) -> Tensor:
    """Join one sequence's pages into a cache of [1, heads, slots, head_width]."""
    held = op.Transpose(op.Gather(pool, op.Compress(pages, pages >= 0)), perm=[1, 0, 2, 3])
    shape = op.Concat([1], op.Shape(pool, start=1, end=2), [-1], op.Shape(pool, start=3), axis=0)
    return op.Reshape(held, shape)


def _read_pages_rule(pool: Type, pages: Type) -> Type:
    return Type(pool.dtype, (1, pool.shape[1], "own_slots", pool.width))


def WritePages(pool: Tensor, pages: Tensor, cache: Tensor) -> Tensor:
    """Put what ReadPages gave back into the pool."""
    shape = op.Concat(op.Shape(pool, start=1, end=2), [-1], op.Shape(pool, start=2), axis=0)
    held = op.Transpose(op.Reshape(cache, shape), perm=[1, 0, 2, 3])
    return op.ScatterND(pool, op.Unsqueeze(op.Compress(pages, pages >= 0), [1]), held)


def _write_pages_sample(random: Generator) -> Case:
    count, heads, slots, head_width = (size(random, 5) for _ in range(4))
    pool = normal(random, count + 2, heads, slots, head_width)
    pages = np.append(random.permutation(count + 2)[:count], -1)
    return Case([pool, pages, normal(random, 1, heads, count * slots, head_width)])


def PagedAttention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    sequences: Tensor,
    pages: Tensor,
    window: int,
    cap: float = 0.0,
) -> Tensor:
    """Apply Attention to each sequence."""
    if op.Size(sequences) == 0:
        attended = own.Attention(query, keys, values, mask, window=window, cap=cap)
    else:
        attended = op.Slice(query, [0], [0], [1])
        for index in range(op.Gather(op.Shape(sequences), 0)):
            held, length = op.Gather(pages, index), op.Slice(op.Gather(sequences, index), [1], [2])
            one = own.Attention(
                own.TokensOf(query, sequences, index),
                own.ReadPages(keys, held),
                own.ReadPages(values, held),
                op.Expand(op.Constant(value_int=1), op.Concat([1], length, axis=0)),
                window=window,
                cap=cap,
            )
            attended = op.Concat(attended, one, axis=1)
    return attended


def _paged_attention_rule(
    query: Type,
    keys: Type,
    values: Type,
    mask: Type,
    sequences: Type,
    pages: Type,
    window: int,
    cap: float = 0,
) -> Type:
    require_table(sequences)
    ATTENTION.rule(query, _one_row_each(keys, query), _one_row_each(values, query), mask, window)
    return query


def CachedPagedAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    mask: Tensor,
    sequences: Tensor,
    key_sequences: Tensor,
    pages: Tensor,
    window: int,
    spare_slots: int,
    cap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply CachedAttention to each sequence. No two may share a page that either appends to.

    Trimming leaves more keys than queries, so each has its own table. With a window, a sequence's
    ring is as many of its first pages as it takes to hold `window + spare_slots`.
    """
    if op.Size(sequences) == 0:
        attended, keys, values = own.CachedAttention(
            query, key, value, past_keys, past_values, mask, window=window, cap=cap
        )
    else:
        page_slots = op.Shape(past_keys, start=2, end=3)
        ring_pages = (page_slots - 1 + window + spare_slots) / page_slots
        most = op.Where(window == 0, op.Shape(pages, start=1), ring_pages)
        used = op.Slice(pages, [0], most, [1])
        attended = op.Slice(query, [0], [0], [1])
        keys, values = op.Identity(past_keys), op.Identity(past_values)
        for index in range(op.Gather(op.Shape(sequences), 0)):
            held, length = op.Gather(used, index), op.Slice(op.Gather(sequences, index), [1], [2])
            one, own_keys, own_values = own.CachedAttention(
                own.TokensOf(query, sequences, index),
                own.TokensOf(key, key_sequences, index),
                own.TokensOf(value, key_sequences, index),
                own.ReadPages(keys, held),
                own.ReadPages(values, held),
                op.Expand(op.Constant(value_int=1), op.Concat([1], length, axis=0)),
                window=window,
                cap=cap,
            )
            attended = op.Concat(attended, one, axis=1)
            keys = own.WritePages(keys, held, own_keys)
            values = own.WritePages(values, held, own_values)
    return attended, keys, values


def _cached_paged_attention_rule(
    query: Type,
    key: Type,
    value: Type,
    past_keys: Type,
    past_values: Type,
    mask: Type,
    sequences: Type,
    key_sequences: Type,
    pages: Type,
    window: int,
    spare_slots: int,
    cap: float = 0,
) -> list[Type]:
    require_table(sequences)
    require_table(key_sequences)
    pasts = _one_row_each(past_keys, query), _one_row_each(past_values, query)
    CACHED_ATTENTION.rule(query, key, value, *pasts, mask, window)
    return [query, past_keys, past_values]


def _one_row_each(pool: Type, query: Type) -> Type:
    """Return the type of the caches that the query's rows have in a pool of any size."""
    return Type(pool.dtype, (query.shape[0], *pool.shape[1:]))


def _packed_sample(random: Generator, rings: bool) -> Case:
    """Draw steps, chunks and sequences with no queries, whose pages are scattered over a pool."""
    count, heads, head_width = size(random, 5), size(random, 3), size(random, 70)
    page_slots = int(random.choice([128, 128, size(random, 200)]))
    window = size(random, 200) if random.random() < 0.5 else 0
    spare = size(random, 20) - 1
    queries = [size(random, 100) - (random.random() < 0.2) for _ in range(count)]
    appended = [n + (size(random, 150) if random.random() < 0.3 else 0) for n in queries]
    lengths = [n + size(random, 700) - (n > 0) for n in appended]
    slots = [min(n, window + spare + page_slots) if rings and window else n for n in lengths]
    held = -(-np.array(slots) // page_slots)
    pages = np.full((count, held.max()), -1)
    pages[np.arange(held.max()) < held[:, None]] = random.permutation(held.sum() + 2)[2:]
    pools = normal(random, 2, held.sum() + 2, heads, page_slots, head_width)
    inputs = [
        2 * normal(random, 1, sum(queries), size(random, 5) * heads * head_width),
        *normal(random, 2, 1, sum(appended), heads * head_width),
        *pools.astype(np.float16 if random.random() < 0.5 else np.float32),
        np.ones((1, 1), np.int64),
        sample_table(random, queries, lengths),
        sample_table(random, appended, lengths),
        pages,
    ]
    return Case(inputs, {"window": window, "spare_slots": spare, **sample_cap(random)})


def _paged_attention_sample(random: Generator) -> Case:
    if random.random() < 0.2:
        case = ATTENTION.sample(random)
        return Case([*case.inputs, NO_SEQUENCES, NO_PAGES], case.attributes)
    case = _packed_sample(random, rings=False)
    query, _, _, keys, values, mask, sequences, _, pages = case.inputs
    inputs = [query, keys, values, mask, sequences, pages]
    return Case(inputs, {name: n for name, n in case.attributes.items() if name != "spare_slots"})


def _cached_paged_attention_sample(random: Generator) -> Case:
    if random.random() < 0.2:
        case = CACHED_ATTENTION.sample(random)
        inputs = [*case.inputs, NO_SEQUENCES, NO_SEQUENCES, NO_PAGES]
        return Case(inputs, {**case.attributes, "spare_slots": 16})
    return _packed_sample(random, rings=True)


READ_PAGES = Op(
    ReadPages,
    _read_pages_rule,
    lambda random: Case(_write_pages_sample(random).inputs[:2]),
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
)
WRITE_PAGES = Op(
    WritePages,
    lambda pool, pages, cache: pool,
    _write_pages_sample,
    version=1,
    reach=EVERY_TOKEN,
    matrices=(),
    cost=free,
)
PAGED_ATTENTION = Op(
    PagedAttention,
    _paged_attention_rule,
    _paged_attention_sample,
    version=1,
    reach=PER_TOKEN,
    matrices=(),
    cost=attention_cost,
    kernels=CPU,
)
CACHED_PAGED_ATTENTION = Op(
    CachedPagedAttention,
    _cached_paged_attention_rule,
    _cached_paged_attention_sample,
    version=1,
    reach=Window(("key", "value")),
    matrices=(),
    cost=attention_cost,
    kernels=CPU,
)
