"""Generation against transformers' `generate` with eager attention, one prompt at a time, as the authors evaluate.

The model is `benchmarks/step.py`'s: a tenth of 2B on a CPU, and the whole on a GPU. Answers never stop early.
"""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel, Qwen3Config
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.qwen3.modeling_qwen3 import eager_attention_forward

from benchmarks.baseline import Baseline, Inputs, dense_mask
from benchmarks.measuring import ON_GPU, apart, configured, drawn_weights, peak, reset_peak
from neo_train.config import MediaLimits
from neo_train.data.collate import collate
from neo_train.data.serialize import Sample
from neo_train.data.tokenizer import Tokenizer
from neo_train.infer import Chat, Question, Sampling, VideoStream
from neo_train.infer.cache import Cache
from neo_train.infer.checkpoint import Description
from neo_train.infer.generate import generate
from neo_train.model.neo import Neo
from neo_train.model.weights import DTYPES, materialize

QUESTIONS, FRAMES = 12, 64


class Generating(PreTrainedModel, GenerationMixin):
    """The baseline's layers under transformers' cache and loop. It shares our model's weights."""

    config_class = Qwen3Config

    def __init__(self, ours: Neo) -> None:
        arch = ours.arch
        super().__init__(Qwen3Config.from_dict({"num_hidden_layers": arch.layers, "attn_implementation": "eager"}))
        self.baseline = Baseline(arch)
        self.baseline.load_state_dict(ours.state_dict(), assign=True)
        self.groups = SimpleNamespace(num_key_value_groups=arch.heads // arch.kv_heads, training=False)

    def answer(self, prompt: Sample, new_tokens: int) -> list[int]:
        self.inputs = Inputs.of(collate([prompt], len(prompt.ids)))
        ids = self.inputs.input_ids[None].to(self.device)
        generate: Any = self.generate
        return generate(ids, max_new_tokens=new_tokens, do_sample=False)[0, len(prompt.ids) :].tolist()

    def forward(self, input_ids: Tensor, **given: Any) -> CausalLMOutputWithPast:
        cache_name = "cache" if "cache" in given else "past_key_values"  # by transformers' version
        cache = given[cache_name]
        model, inputs, past = self.baseline, self.inputs, cache.get_seq_length()
        if past:
            x, mask = model.language_model.model.embed_tokens(input_ids), None
            thw = torch.tensor([[int(inputs.thw[0, -1]) + 1 + past - len(inputs.unit)], [0], [0]], device=self.device)
        else:
            x, thw = model.embed(inputs), inputs.thw.to(self.device)
            mask = torch.where(dense_mask(inputs.sample, inputs.unit), 0, -torch.inf).to(x)[None, None]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = cache.update(k, v, layer)
            groups: Any = self.groups
            return eager_attention_forward(groups, q, keys, values, mask, v.shape[-1] ** -0.5)[0].transpose(1, 2)

        rotations = model.rotations(x, thw)
        for number, layer in enumerate(model.language_model.model.layers):
            x = layer(x, rotations, partial(attend, number))
        logits = model.language_model.lm_head(model.language_model.model.norm(x[:, -1:]))
        return CausalLMOutputWithPast(logits=logits, **{cache_name: cache})


def loaded() -> Chat:
    (config, model), device = configured("sft", []), torch.device("cuda" if ON_GPU else "cpu")
    materialize(model, drawn_weights(model, device), device, DTYPES[config.engine.precision])
    return Chat(model.requires_grad_(False), Description(model.arch, Tokenizer.of_bytes(), MediaLimits()))


def picture(height: int, width: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def seconds(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def answering(is_ours: bool) -> dict[str, float]:
    """The seconds of image questions of 250 to 420 tokens, and of decoding alone."""
    chat = loaded()
    theirs = Generating(chat.model)

    def answer(prompts: list[Sample], new_tokens: int) -> Any:
        if is_ours:
            return generate(chat.model, prompts, Sampling(new_tokens), ())
        return [theirs.answer(prompt, new_tokens) for prompt in prompts]

    pictures = [picture(384 + 32 * (n % 5), 576, n) for n in range(QUESTIONS)]  # all differ, so none is shared
    questions = [Question("What is it? " * (2 + n % 4), [pictures[n]]) for n in range(QUESTIONS)]
    prompts = [chat.prompt(question.record()) for question in questions]
    answer(prompts[:2], 2)
    one = [min(seconds(partial(answer, prompts[:1], count)) for _ in range(2)) for count in (1, 129)]
    batches = {f"batch_of_{count}_new_tokens": seconds(partial(answer, prompts, count)) for count in (2, 64)}
    on_two = [chat.prompt(replace(q, images=[pictures[n // 6]]).record()) for n, q in enumerate(questions)]
    batches["six_questions_an_image"] = seconds(partial(answer, on_two, 2))  # as in each of POPE's settings
    return {**batches, "decoding_one_prompt": one[1] - one[0]}


def prefill_and_stream() -> dict[str, Any]:
    chat, memory = loaded(), {}
    for side in (1024, 1440, 2048):
        prompt = chat.prompt(Question("What is it?", [picture(side, side)]).record())
        held = reset_peak()
        Cache(chat.model, 1).read([prompt])
        memory[len(prompt.ids)] = round((peak() - held) / len(prompt.ids) / 1e3)
    chat.description = replace(chat.description, limits=MediaLimits(min_pixels=4096))
    stream, frame = VideoStream(chat), picture(192, 320)
    adding = [seconds(partial(stream.add_frame, frame)) for _ in range(FRAMES)]
    again = seconds(lambda: chat.ask("?", videos=[[frame] * FRAMES], sampling=Sampling(1)))
    return {"prefill_kb_per_token": memory, "last_frame_over_all_frames": round(adding[-1] / again, 3)}


def main() -> None:
    theirs, ours = (apart(answering, is_ours, as_ours=is_ours) for is_ours in (False, True))
    ratios = {name: round(theirs[name] / ours[name], 2) for name in ours}
    print(json.dumps({"ratio": ratios, "seconds": ours, **apart(prefill_and_stream)}))


if __name__ == "__main__":
    main()
