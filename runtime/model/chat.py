"""Streamed replies from a package, through its chat template where it has one."""

import queue
import threading
from collections.abc import Iterator
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer, StoppingCriteria, StoppingCriteriaList, TextIteratorStreamer

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath
from semiopen.formats.package.file_kinds import has_tokenizer
from semiopen.runtime.architecture.devices import pick_device
from semiopen.runtime.model.loading import SemiOpenModel, reuse_prefixes


class _Cancelled(StoppingCriteria):
    def __init__(self) -> None:
        self.event = threading.Event()

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return torch.full(input_ids.shape[:1], self.event.is_set(), device=input_ids.device)


class Chat:
    """A conversation with the model in `package`, a folder or a hub repo.

    `system` is the system message, `device` is a torch device, and `load_options` go to
    `SemiOpenModel.from_pretrained`. A model with no chat template continues each prompt on its own.
    A later turn costs the licence only its new tokens.
    """

    def __init__(
        self,
        package: StrPath,
        *,
        system: str | None = None,
        device: str | None = None,
        **load_options: Any,
    ) -> None:
        load_options["head"] = "causal-lm"  # And not whichever a fine-tune was saved with.
        self.model = SemiOpenModel.from_pretrained(package, **load_options).to(pick_device(device))
        reuse_prefixes(self.model)
        folder = self.model.semiopen_folder
        if not has_tokenizer(folder):
            raise SemiOpenError(f"{package} has no tokenizer, so it takes token ids but no text.")
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if system is not None and not self.tokenizer.chat_template:
            raise SemiOpenError(f"{package} has no chat template, so it takes no system message.")
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(
        self, prompt: str, *, max_new_tokens: int = 256, temperature: float | None = None
    ) -> Iterator[str]:
        """Yield the reply to `prompt` in pieces, as it is made, and add both to `messages`.

        A `temperature` of 0 decodes greedily, and None leaves the choice to the package.
        """
        messages = [*self.messages, {"role": "user", "content": prompt}]
        ids = self._encode(messages)
        context = getattr(self.model.config, "max_position_embeddings", None)
        room = max_new_tokens if context is None else context - ids.shape[1]
        if room < 1:
            raise SemiOpenError(
                f"The text has {ids.shape[1]:,} tokens, and the model's context holds {context:,}.",
                "Shorten it, or start a new chat.",
            )
        options: dict[str, Any] = {
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": min(max_new_tokens, room),
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
            "tokenizer": self.tokenizer,  # For the package's stop_strings.
        }
        if temperature is not None:
            options["do_sample"] = temperature > 1e-5  # Any colder would overflow the logits.
            if options["do_sample"]:
                options["temperature"] = float(temperature)
        pieces = []
        for piece in self._stream(ids, options):
            pieces.append(piece)
            yield piece
        self.messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]

    def _encode(self, messages: list[dict[str, str]]) -> torch.Tensor:
        prompt = messages[-1]["content"]
        if not prompt.strip():
            raise SemiOpenError("The prompt is empty.")
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise SemiOpenError("The prompt is not valid UTF-8.") from None
        if self.tokenizer.chat_template:
            try:
                encoded = self.tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
                )
            except TemplateError as error:
                raise SemiOpenError(f"The chat template refuses this chat: {error}") from None
        else:
            encoded = self.tokenizer(prompt, return_tensors="pt", verbose=False)
        ids: torch.Tensor = encoded["input_ids"].to(self.model.device)
        return ids

    def _stream(self, ids: torch.Tensor, options: dict[str, Any]) -> Iterator[str]:
        if (self.model.generation_config.num_beams or 1) > 1:
            # Which beam wins is known only at the end, so there is nothing to stream.
            reply = self.model.generate(ids, **options)[0, ids.shape[1] :]
            yield self.tokenizer.decode(reply, skip_special_tokens=True)
            return
        streamer = TextIteratorStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
        cancelled = _Cancelled()
        failures: queue.SimpleQueue[Exception] = queue.SimpleQueue()

        def generate() -> None:
            try:
                self.model.generate(
                    ids,
                    streamer=streamer,
                    stopping_criteria=StoppingCriteriaList([cancelled]),
                    **options,
                )
            except Exception as error:
                failures.put(error)
                streamer.end()

        thread = threading.Thread(target=generate, daemon=True)
        thread.start()
        try:
            yield from filter(None, streamer)
        finally:
            cancelled.event.set()
            thread.join()
        if not failures.empty():
            raise failures.get()
