"""Writing the input of a batch job, and reading its output."""

import json


def write_rows(path, rows):
    """A string is written as it is."""
    lines = [row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows]
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def sampled_rows(count, max_tokens=12):
    """With no seeds, so that only the job can make them repeatable."""
    options = {"temperature": 1.5, "max_tokens": max_tokens, "ignore_eos": True}
    return [
        {"custom_id": f"r{n}", "messages": [{"role": "user", "content": f"naïve {n % 7}"}]}
        | options
        for n in range(count)
    ]


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def choices(path):
    """By custom_id, of which none may repeat."""
    lines = read_lines(path)
    found = {line["custom_id"]: line["response"]["body"]["choices"] for line in lines}
    assert len(found) == len(lines)
    return found
