"""Turns a traced reply into what `explain` shows, in the terminal and on its page alike."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kapitsa import Reply, Round
from kapitsa._base.terminal import visible
from kapitsa._cli.explain.advice import advice
from kapitsa._engine.proposers import TARGET, Piece, PieceReader, proposer_of, short_name, spelling
from kapitsa._engine.request import Options
from kapitsa._engine.runtime import Runtime

_BANDS = 5
_WORTHWHILE = 1.1  # times the speed of plain decoding


@dataclass(frozen=True)
class Row:
    label: str
    parent: int
    depth: int
    sees: list[int]
    proposer: str
    drafted: float  # these two are probabilities, given the parent
    predicted: float


@dataclass(frozen=True)
class Size:
    rows: int
    expected: float
    cost_ms: float


@dataclass(frozen=True)
class Step:
    rows: list[Row]
    path: list[int]
    choice: str  # the target's own, after the path
    ms: float
    sizes: list[Size]


@dataclass(frozen=True)
class Band:
    """The tested guesses whose predicted acceptance fell in one range."""

    predicted: float
    real: float
    count: int


@dataclass(frozen=True)
class Explanation:
    """Every string in it has been through `visible`."""

    model: str
    prompt: str
    pieces: list[Piece]
    proposers: dict[str, int]  # the reply's tokens from each; TARGET is first
    steps: list[Step]
    bands: list[Band]
    findings: list[str]
    opening_round: int  # that the page shows first, from 1


def explain(
    runtime: Runtime, model: str, prompt: str, options: Options, reply: Reply, plain: Reply | None
) -> Explanation:
    """`plain` is the same request without speculation, if anything was drafted."""

    def label(token: int) -> str:
        return visible(spelling(runtime, token).decode(errors="backslashreplace"), keep="")

    steps, emitted = [], 1
    for item in reply.rounds:
        emitted += len(item.path)
        steps.append(_step(item, reply.tokens[emitted - 1], label))
    pieces = list(PieceReader(runtime).read(reply.tokens, reply.rounds, final=True))
    offered = sorted({row.proposer for step in steps for row in step.rows[1:]})
    counts = Counter(piece.proposer for piece in pieces)
    return Explanation(
        model=visible(model, keep=""),
        prompt=visible(prompt),
        pieces=pieces,
        proposers={name: counts[name] for name in (TARGET, *offered)},
        steps=steps,
        bands=bands_of(reply.rounds),
        findings=[visible(line, keep="") for line in _findings(reply, plain, options)],
        opening_round=_first_tree(reply.rounds),
    )


def _first_tree(rounds: Sequence[Round]) -> int:
    """The first with branches or, if there is none, with a guess."""
    shapes = [(len(set(r.tree.parents)) < len(r.tree), len(r.tree) > 1) for r in rounds]
    return 1 + shapes.index(max(shapes)) if shapes else 1


def _step(item: Round, choice: int, label: Callable[[int], str]) -> Step:
    tree = item.tree
    columns = zip(tree.tokens, tree.parents, tree.depths, tree.masks, strict=True)
    rows = [
        Row(
            label=label(token),
            parent=parent,
            depth=depth,
            sees=[other for other in range(row + 1) if mask >> other & 1],
            proposer=proposer_of(item, row),
            drafted=round(item.draft_probs[row], 4),
            predicted=round(item.calibrated_probs[row], 4),
        )
        for row, (token, parent, depth, mask) in enumerate(columns)
    ]
    sizes = [Size(n, round(item.expected[n], 4), round(item.cost_ms[n], 4)) for n in item.expected]
    return Step(rows, item.path, label(choice), item.seconds * 1000, sizes)


def bands_of(rounds: Sequence[Round]) -> list[Band]:
    """Only the children of accepted rows were put to the test, and none past the reply's end."""
    outcomes: list[list[tuple[float, bool]]] = [[] for _ in range(_BANDS)]
    for number, item in enumerate(rounds, 1):
        testing = item.path if number < len(rounds) else item.path[:-1]
        for row, parent in enumerate(item.tree.parents):
            if parent in testing:
                predicted = item.calibrated_probs[row]
                band = min(int(predicted * _BANDS), _BANDS - 1)
                outcomes[band].append((predicted, row in item.path))
    return [
        Band(sum(p for p, _ in band) / len(band), sum(h for _, h in band) / len(band), len(band))
        for band in outcomes
        if band
    ]


def _findings(reply: Reply, plain: Reply | None, options: Options) -> Iterator[str]:
    stats = reply.stats
    if plain is None:
        yield f"Nothing was drafted: {stats.no_speculation}."
        yield from advice(reply, options)
        return
    decoded = len(reply.tokens) - 1
    round_ms = 1000 * stats.decode_s / stats.rounds
    if plain.stats.decode_s > 0 and stats.decode_s > 0:
        plain_ms = 1000 * plain.stats.decode_s / plain.stats.rounds
        gain, cost = decoded / stats.rounds, round_ms / plain_ms
        same = ", for the same text" if plain.tokens == reply.tokens else ""
        yield (
            f"A round gave {gain:.2f} tokens and cost {cost:.2f} plain passes: "
            f"{gain / cost:.2f}x the speed of plain decoding{same}."
        )
        yield (
            f"A round took {round_ms:.1f} ms, {stats.draft_s / stats.decode_s:.0%} of it drafting, "
            f"with a tree of {1 + stats.drafted / stats.rounds:.1f} rows. "
            f"A plain pass took {plain_ms:.1f} ms."
        )
    if idle := sum(len(item.tree) == 1 for item in reply.rounds):
        yield f"In {idle} of {stats.rounds} rounds there was no guess worth checking."
    for drafter, (right, tested) in stats.first_choices.items():
        if tested:
            yield f"The first guess of {short_name(drafter)} was right {right} times in {tested}."
    if predicted := stats.accepted_prediction_tokens + stats.rejected_prediction_tokens:
        yield (
            f"Of the prediction's {predicted} tokens, {stats.accepted_prediction_tokens} "
            "appeared in the reply."
        )
    if stats.warning:
        yield f"Warning: {stats.warning}."
    if plain.stats.decode_s * len(reply.tokens) < _WORTHWHILE * stats.decode_s * len(plain.tokens):
        yield from advice(reply, options)
