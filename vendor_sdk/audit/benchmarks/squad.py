"""SQuAD 2.0 on its answerable questions, marked item by item.

Half of its questions have no answer, so a model that says nothing gets about 50 on the overall
scores. The harness also marks only the whole set, with code that it downloads after the last item.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

METRICS = ("HasAns_EM", "HasAns_F1")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def is_squad(task: Any) -> bool:
    return type(task).__name__ == "SQuAD2"


def keep_answerable(task: Any) -> None:
    """Change one loaded task. Its prompts and its few-shot examples stay the harness's."""
    docs = task.validation_docs()
    docs = docs.select([n for n, answers in enumerate(docs["answers"]) if answers["text"]])
    task.validation_docs = lambda: docs
    # For few-shot examples, lm-eval 0.4.13 passes these two an argument that they do not take.
    prompt, target = task.doc_to_text, task.doc_to_target
    task.doc_to_text = lambda doc, *_: prompt(doc)
    task.doc_to_target = lambda doc, *_: target(doc).lstrip()  # The harness adds the space too.
    task.process_results = lambda doc, results: marks(results[0], doc["answers"]["text"])
    task.aggregation = lambda: dict.fromkeys(METRICS, fmean)
    task.higher_is_better = lambda: dict.fromkeys(METRICS, True)


def marks(said: str, answers: Sequence[str]) -> dict[str, float]:
    """Return the exact match and the F1 of words, each against the answer that suits it best."""
    words = _words(said)
    rights = [right for right in map(_words, answers) if right] or [[]]
    best = (float(words in rights), max(_f1(words, right) for right in rights))
    return dict(zip(METRICS, best, strict=True))


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(said: list[str], right: list[str]) -> float:
    shared = (Counter(said) & Counter(right)).total()
    return 2 * shared / (len(said) + len(right)) if said or right else 1.0
