"""The likeliest letter of each frame, without repeats and blanks."""

import itertools
import json

BLANK, SPACE = "<pad>", "|"


def load(folder):
    global letters
    letters = {number: it for it, number in json.loads((folder / "vocab.json").read_text()).items()}


def predict(inputs, models):
    heard = (letters[number] for number, _ in itertools.groupby(inputs["logits"][0].argmax(-1)))
    text = "".join(letter for letter in heard if letter != BLANK)
    return {"text": [text.replace(SPACE, " ").strip()]}
