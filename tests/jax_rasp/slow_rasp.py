"""Each library function as a plain loop over prefixes: the truth that the fast ones must match."""

from fractions import Fraction


def _each_prefix(rule):
    return lambda x: [int(rule(x[: i + 1])) for i in range(len(x))]


def _places(x, value):
    return [j for j, own in enumerate(x) if own == value]


def _each_query(rule):
    return lambda x, queries: [rule(_places(x[: i + 1], q)) for i, q in enumerate(queries)]


def _mode(prefix):
    most = max(map(prefix.count, prefix))
    return [own for j, own in enumerate(prefix) if prefix[: j + 1].count(own) == most][-1]


def index_select(x, idx):
    return [x[j] if 0 <= j <= i else 0 for i, j in enumerate(idx)]


def induct(k, q, offset):
    found = [_places(k[: i + 1], own) for i, own in enumerate(q)]
    return index_select(k, [places[0] + offset if places else -1 for places in found])


def kqv(k, q, v, pred, default, reduction):
    reduce = {"max": max, "min": min, "mean": lambda own: int(Fraction(sum(own), len(own)))}
    chosen = [[v[j] for j in range(i + 1) if pred(k[j], q[i])] for i in range(len(k))]
    return [reduce[reduction](own) if own else default for own in chosen]


UNARY = {
    "indices": _each_prefix(lambda p: len(p) - 1),
    "cumsum": _each_prefix(lambda p: len(p) - p.count(0)),
    "maximum": _each_prefix(max),
    "minimum": _each_prefix(min),
    "argmax": _each_prefix(lambda p: _places(p, max(p))[-1]),
    "argmin": _each_prefix(lambda p: _places(p, min(p))[-1]),
    "first_true": _each_prefix(lambda p: next((j for j, own in enumerate(p) if own), -1)),
    "binary_mode": _each_prefix(lambda p: p.count(1) > p.count(0)),
    "mode": _each_prefix(_mode),
}
BINARY = {
    "num_prev": _each_query(len),
    "has_seen": _each_query(lambda places: int(bool(places))),
    "firsts": _each_query(lambda places: min(places, default=-1)),
    "lasts": _each_query(lambda places: max(places, default=-1)),
    "index_select": index_select,
    "mask": lambda x, keep: [own if kept else 0 for own, kept in zip(x, keep, strict=True)],
}
