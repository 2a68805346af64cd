"""Prose, code, JSON and several languages, for comparing real models."""

MIXED_TEXT = """\
The ferry left the north pier at a quarter past six, as it had every morning for thirty years. Marta
counted the passengers twice, wrote 41 in the log, and went below to see why the second pump was
knocking again. It was the bearing. She had ordered a new one in March, and the supplier had sent,
in turn, an apology, an invoice, and a box of the wrong gaskets.

Tides are caused mostly by the Moon, whose pull is stronger on the near side of the Earth than on
the far side. Since the Moon moves on while the Earth turns, high water comes about 50 minutes later
each day. If it is at 06:15 on Monday, then on Thursday it is at 06:15 + 3 * 50 min = 08:45.

def next_tide(hour: float, days: int) -> float:
    \"\"\"The time of high water after some days.\"\"\"
    return (hour + days * 50 / 60) % 24

for day in range(7):
    print(f"{day}: {next_tide(6.25, day):.2f}")

{"port": "Ærøskøbing", "berths": [1, 2, 5], "open": true}

Le dernier bateau part à vingt heures, sauf le dimanche. Die Fähre fällt bei Nebel aus. 港は静かだ。
"""
