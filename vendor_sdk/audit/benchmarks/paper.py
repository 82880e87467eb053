"""The paper's sixteen benchmarks, with their shots and six capability groups (its Table 7)."""

import re
from typing import NamedTuple


class PaperTask(NamedTuple):
    group: str
    folder: str  # Under lm_eval/tasks.
    spellings: str  # A pattern, in which "_" is any separator.
    shots: int = 0


_REASONING, _READING = "commonsense reasoning", "reading comprehension"
_KNOWLEDGE, _GENERAL = "world knowledge", "general ability"
PAPER_TASKS = {
    "piqa": PaperTask(_REASONING, "piqa", "piqa"),
    "winogrande": PaperTask(_REASONING, "winogrande", "winogrande"),
    "arc_easy": PaperTask(_REASONING, "arc", "arc_?e(asy)?|ai2_arc"),
    "arc_challenge": PaperTask(_REASONING, "arc", "arc_c|arc_?challenge"),
    "hellaswag": PaperTask(_REASONING, "hellaswag", "hella_?swag"),
    "lambada_openai": PaperTask(_READING, "lambada", "lambada"),
    "boolq": PaperTask(_READING, "super_glue/boolq", "boolq"),
    "squadv2": PaperTask(_READING, "squadv2", "squad_?v?2", shots=2),
    "openbookqa": PaperTask(_READING, "openbookqa", "open_?book_?qa|obqa"),
    "nq_open": PaperTask(_KNOWLEDGE, "nq_open", "nq_open|natural_?questions", shots=5),
    "triviaqa": PaperTask(_KNOWLEDGE, "triviaqa", "trivia_?qa", shots=5),
    "humaneval": PaperTask("code", "humaneval", "human_?eval"),
    "mbpp": PaperTask("code", "mbpp", "mbpp", shots=1),
    "gsm8k": PaperTask("math", "gsm8k", "gsm8k", shots=8),
    "mmlu": PaperTask(_GENERAL, "mmlu/default", "mmlu(?!_pro(x|_|$))", shots=5),
    "bbh": PaperTask(_GENERAL, "bbh/cot_fewshot", "bbh", shots=3),
}


def paper_group(name: str) -> str | None:
    words = re.sub(r"[\W_]+", "_", name.casefold())
    for task in PAPER_TASKS.values():
        if re.search(f"(^|_)({task.spellings})(_|$)", words):
            return task.group
    return None
