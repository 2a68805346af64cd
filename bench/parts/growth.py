"""Whether time and memory grow faster than the context."""

from collections.abc import Iterator

from harness import long_work, sides
from harness.results import Cell, Table
from harness.setting import LONG, Setting, label


def measure(setting: Setting) -> Iterator[Table]:
    model = setting.model(LONG)
    rows: list[list[Cell]] = []
    for tokens in setting.size((1600, 16_000), (100, 200)):
        opening, questions = long_work.chat(setting.tokenizer(model), tokens)
        messages = [*opening, {"role": "user", "content": questions[0]}]
        with sides.warmed_up(setting, {"": sides.kapitsa(setting, model)}) as ready:
            side, count = ready[""], setting.size(96, 4)
            before = side.child.resident_bytes()
            turn = side.answer(messages, count)
            after = side.child.resident_bytes()
            plain = side.answer(messages, count, speculate=False)
        speed = sides.speed([turn])
        speeds = [turn.prompt_tokens / turn.prompt_s, speed, speed / sides.speed([plain])]
        rows.append([tokens, *speeds, (after - before) / 1e6])
    caption = f"The first turn of that chat on {label(model)}, at other lengths:"
    columns = [
        "Context",
        "Prompt, tok/s",
        "Decoding, tok/s",
        "Speed-up over plain",
        "Added memory, MB",
    ]
    yield Table("growth", caption, columns, rows)
