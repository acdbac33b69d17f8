"""Sorting and top-k, with PyTorch's order for ties and NaN.

Unless a sort is stable, the order of ties is whatever the C++ library's `sort`, `partial_sort` and
`nth_element` leave. Rows with ties follow libstdc++'s algorithms, as PyTorch does on Linux.
"""

import numpy as np

from offramp.sdk import Array

# An element's rank, which is compared, and its position, which is not.
_Item = tuple[int, int]
_INSERTION_SORT_SIZE = 16
# PyTorch uses a heap for rows that are at least this many times longer than k.
_HEAP_RATIO = 64
# From this size on, it sorts a vector of integers upwards with a radix sort, which is stable.
_RADIX_SIZE = 32768


def _stable_order(x: Array, axis: int, descending: bool) -> Array:
    """The indices of a stable sort. NaN is the largest."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    order = np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    return np.asarray(x.shape[axis] - 1 - order)


def _has_ties(ordered: Array) -> Array:
    left, right = ordered[..., :-1], ordered[..., 1:]
    return np.asarray(((left == right) | ((left != left) & (right != right))).any(-1))


def _ranks(x: Array, descending: bool) -> Array:
    """Integers that rise in the wanted order, and are equal for ties."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return -ranks if descending else ranks


def sort_order(x: Array, axis: int, descending: bool, stable: bool) -> Array:
    order = _stable_order(x, axis, descending)
    by_radix = x.ndim == 1 and x.dtype.kind in "iu" and x.size >= _RADIX_SIZE and not descending
    if not (stable or by_radix or x.shape[axis] <= _INSERTION_SORT_SIZE):
        rows, orders = (np.atleast_2d(np.moveaxis(each, axis, -1)) for each in (x, order))
        tied = _has_ties(np.take_along_axis(rows, orders, -1))
        if tied.any():
            orders[tied] = _introsort(_ranks(rows[tied], descending))
    return order


def top_indices(x: Array, k: int, axis: int, largest: bool, ordered: bool) -> Array:
    moved = np.moveaxis(x, axis, -1)
    size = moved.shape[-1]
    if not (k and x.size):
        return np.moveaxis(np.empty((*moved.shape[:-1], k), np.int64), -1, axis)
    rows, count = moved.reshape(-1, size), min(k + 1, size)
    uses_heap = k * _HEAP_RATIO <= size
    each = np.arange(len(rows))[:, None]
    if uses_heap:
        split = np.argpartition(rows, size - count if largest else count - 1)
        best = split[:, -count:] if largest else split[:, :count]
        best = best[each, _stable_order(rows[each, best], 1, largest)]
    else:
        best = _stable_order(rows, 1, largest)[:, :count]
    tied = _has_ties(rows[each, best])
    result = best[:, :k].astype(np.int64)
    for row in np.flatnonzero(tied | (not (ordered or uses_heap))):
        ranks = _ranks(rows[row], largest)
        items = list(zip(ranks.tolist(), range(size), strict=True))
        if uses_heap:
            _heap_sort(items, 0, k, size)
        else:
            _nth_element(items, k - 1)
            if ordered:
                front = np.array(list(map(_rank, items[: k - 1])))
                items[: k - 1] = [items[i] for i in sort_order(front, 0, False, False)]
        result[row] = [position for _, position in items[:k]]
    return np.moveaxis(result.reshape(*moved.shape[:-1], k), -1, axis)


def _rank(item: _Item) -> int:
    return item[0]


def _sift(items: list[_Item], first: int, hole: int, length: int, item: _Item) -> None:
    """Move the hole of a max-heap down to a leaf, and then `item` up from there."""
    top = hole
    while (child := 2 * hole + 2) <= length:
        if child == length or items[first + child][0] < items[first + child - 1][0]:
            child -= 1
        items[first + hole], hole = items[first + child], child
    while hole > top and items[first + (parent := (hole - 1) // 2)][0] < item[0]:
        items[first + hole], hole = items[first + parent], parent
    items[first + hole] = item


def _heap_select(items: list[_Item], first: int, middle: int, last: int) -> None:
    length = middle - first
    for parent in reversed(range(length // 2)):
        _sift(items, first, parent, length, items[first + parent])
    for i in range(middle, last):
        if items[i][0] < items[first][0]:
            item, items[i] = items[i], items[first]
            _sift(items, first, 0, length, item)


def _heap_sort(items: list[_Item], first: int, middle: int, last: int) -> None:
    _heap_select(items, first, middle, last)
    for end in range(middle - 1, first, -1):
        item, items[end] = items[end], items[first]
        _sift(items, first, 0, end - first, item)


def _partition(items: list[_Item], first: int, last: int) -> int:
    """Partition around the median of three items. Returns where the upper part starts."""
    low, middle, high = first + 1, (first + last) // 2, last - 1
    a, b, c = items[low][0], items[middle][0], items[high][0]
    if a < b:
        median = middle if b < c else high if a < c else low
    else:
        median = low if a < c else high if b < c else middle
    items[first], items[median] = items[median], items[first]
    pivot = items[first][0]
    while True:
        while items[low][0] < pivot:
            low += 1
        while pivot < items[high][0]:
            high -= 1
        if low >= high:
            return low
        items[low], items[high] = items[high], items[low]
        low, high = low + 1, high - 1


def _nth_element(items: list[_Item], nth: int) -> None:
    first, last = 0, len(items)
    depth = 2 * (last.bit_length() - 1)
    while last - first > 3:
        if not depth:
            _heap_select(items, first, nth + 1, last)
            items[first], items[nth] = items[nth], items[first]
            return
        depth -= 1
        cut = _partition(items, first, last)
        first, last = (cut, last) if cut <= nth else (first, cut)
    items[first:last] = sorted(items[first:last], key=_rank)


def _introsort(ranks: Array) -> Array:
    """The indices that `std::sort` gives for each row. All ranges of one depth split at once."""
    count, size = ranks.shape
    keys, order = ranks.flatten(), np.tile(np.arange(size), count)
    starts = np.arange(count) * size
    ends, depth = starts + size, 2 * (size.bit_length() - 1)
    while (long := ends - starts > _INSERTION_SORT_SIZE).any():
        starts, ends = starts[long], ends[long]
        if not depth:
            for part in map(slice, starts, ends):
                items = list(zip(keys[part].tolist(), order[part].tolist(), strict=True))
                _heap_sort(items, 0, len(items), len(items))
                keys[part], order[part] = zip(*items, strict=True)
            break
        cuts = _partition_all(keys, order, starts, ends)
        starts, ends, depth = np.append(starts, cuts), np.append(cuts, ends), depth - 1
    # It ends with an insertion sort, which is stable.
    last = np.argsort(keys.reshape(count, size), kind="stable")
    return np.take_along_axis(order.reshape(count, size), last, 1)


def _partition_all(keys: Array, order: Array, starts: Array, ends: Array) -> Array:
    """`_partition` of many ranges. `order` is rearranged along with `keys`."""

    def swap(these: Array, those: Array) -> None:
        for array in (keys, order):
            array[these], array[those] = array[those], array[these]

    low, middle, high = starts + 1, (starts + ends) // 2, ends - 1
    a, b, c = keys[low], keys[middle], keys[high]
    rising = np.where(b < c, middle, np.where(a < c, high, low))
    swap(starts, np.where(a < b, rising, np.where(a < c, low, np.where(b < c, high, middle))))
    lengths = ends - starts
    owner = np.repeat(np.arange(len(starts)), lengths)
    places = np.arange(len(owner)) + (ends - np.cumsum(lengths))[owner]
    excess = keys[places] - keys[starts][owner]
    # The nth stop of the scan from the left swaps with the nth from the right, until they cross.
    stops_left, stops_right = (excess >= 0) & (places != starts[owner]), excess <= 0
    left, right, whose = places[stops_left], places[stops_right], owner[stops_left]
    lefts, rights = (np.bincount(each, None, len(starts)) for each in (whose, owner[stops_right]))
    first_left, right_end = np.cumsum(lefts) - lefts, np.cumsum(rights)
    nth = np.arange(len(left)) - first_left[whose]
    partner = right.take(right_end[whose] - 1 - nth, mode="clip")
    swapped = (nth < rights[whose]) & (left < partner)
    swap(left[swapped], partner[swapped])
    swaps = np.bincount(whose[swapped], None, len(starts))
    next_left = np.where(swaps < lefts, left.take(first_left + swaps, mode="clip"), ends)
    last_right = np.where(swaps > 0, right.take(right_end - swaps, mode="clip"), ends)
    return np.asarray(np.minimum(next_left, last_right))
