import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from neo_train.data.record import Record, Role, Turn
from neo_train.errors import UserError
from neo_train.infer import Chat, ContextFull, Conversation, Question, Sampling, VideoStream, cache, live
from neo_train.infer.checkpoint import load_model
from neo_train.infer.generate import generate
from neo_train.infer.questions import conversation
from tests import plain
from tests.helpers import CHECKPOINT, fail, image_bytes, succeed, video_bytes
from tests.packs import random_model, random_samples

SHORT = Sampling(10)
FRAMES = [image_bytes(64, 96, seed) for seed in range(5)]


@pytest.fixture(scope="module")
def chat():
    return Chat.load(CHECKPOINT)


@pytest.fixture
def tokens_read(monkeypatch):
    counts, read = [], cache.Cache.read
    monkeypatch.setattr(cache.Cache, "read", lambda self, s: counts.append(len(s[0].ids)) or read(self, s))
    return counts


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(3))
def test_cached_uncached_and_batched_generation_agree(monkeypatch, device, seed):
    monkeypatch.setattr(cache, "SPARE_PLACES", 1)
    monkeypatch.setitem(cache.TILE, device, 16)
    model, prompts = random_model(device), random_samples(seed, 400)
    expected = [plain.generate(model, prompt, 8) for prompt in prompts]
    assert generate(model, prompts, Sampling(8), ()) == expected
    assert [generate(model, [prompt], Sampling(8), ())[0] for prompt in prompts] == expected
    stops = {answer[3 * number % 8] for number, answer in enumerate(expected[:-1])}  # rows leave at different steps
    cut = [answer[: next((i for i, token in enumerate(answer) if token in stops), 8)] for answer in expected]
    assert generate(model, prompts, Sampling(8), stops) == cut


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_questions_about_one_picture_read_it_once_and_get_the_same_answers(monkeypatch, device):
    chat, read, shown = Chat(*load_model(str(CHECKPOINT), torch.device(device), torch.float32)), cache.Cache.read, []
    wide, tall = Image.new("RGB", (96, 64), "red"), Image.new("RGB", (64, 96), "red")  # the same bytes and token ids
    questions = [Question(text, [picture]) for text in ("What?", "Why is it?") for picture in (wide, tall, FRAMES[0])]
    questions += [Question("Hi"), Question("See <image> now", [wide]), *[Question("How?", videos=[FRAMES[:2]])] * 2]
    expected = [plain.generate(chat.model, chat.prompt(question.record()), 10) for question in questions]

    def counting(self, samples):
        shown.extend(picture for sample in samples for picture in sample.pictures)
        return read(self, samples)

    monkeypatch.setattr(cache.Cache, "read", counting)
    assert [reply.token_ids for reply in chat.ask_all(questions, SHORT)] == expected
    assert len(shown) == 3 + 1 + 2


def test_batches_and_streamed_text_give_the_single_answers(monkeypatch, chat):
    monkeypatch.setattr("neo_train.infer.chat.BATCH_ROWS", 3)
    questions = [Question("Hi"), Question("Same?", FRAMES[:2]), Question("Why? " * 9, videos=[video_bytes()])] * 2
    for sampling in (Sampling(40), Sampling(40, temperature=0.8, top_p=0.9, repetition_penalty=1.2, seed=3)):
        for number, (question, reply) in enumerate(zip(questions, chat.ask_all(questions, sampling), strict=True)):
            asked = question.prompt, question.images, question.videos, replace(sampling, seed=3 + number)
            assert chat.ask(*asked) == reply and "".join(chat.stream(*asked)) == reply.text
    assert chat.ask("Hi", sampling=sampling) != chat.ask("Hi", sampling=replace(sampling, seed=4))


@pytest.mark.parametrize("seed", range(5))
def test_sampling_shapes_logits_as_transformers_does(seed):
    from transformers.generation import logits_process as theirs

    logits, said = 3 * torch.randn(1, 200, generator=torch.Generator().manual_seed(seed)), [4, 9, 9, 17]
    steps = [theirs.RepetitionPenaltyLogitsProcessor(1.3), theirs.TemperatureLogitsWarper(0.7)]
    steps += [theirs.TopKLogitsWarper(20 + 100 * seed), theirs.TopPLogitsWarper(0.9)]
    expected = theirs.LogitsProcessorList(steps)(torch.tensor([said]), logits.clone())[0]
    ours = Sampling(1, 0.7, 0.9, 20 + 100 * seed, 1.3).shaped(logits[0], said)
    torch.testing.assert_close(ours.softmax(0), expected.softmax(0))


def test_a_picture_may_be_a_path_bytes_an_image_or_an_array(chat, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FRAMES[0])
    forms = [path, str(path), FRAMES[0], Image.open(path), np.array(Image.open(path))]
    assert len({chat.ask("What?", [form], sampling=SHORT).text for form in forms}) == 1
    with pytest.raises(UserError, match="must be lists"):
        chat.ask("What?", str(path))


@pytest.mark.parametrize("side", [64, 200])  # at 200, a third image makes the first two smaller
def test_a_conversation_equals_asking_with_the_whole_history(chat, tokens_read, side):
    talk, pairs, shown = Conversation(chat), [], []
    for number, prompt in enumerate(["<image>\nWhat?", "Why?", "And <image>?", "Or <image>?"]):
        next(talk.stream("This one is dropped.", sampling=SHORT)) if number == 3 else None
        images = [image_bytes(side, side, number)] * ("<image>" in prompt)
        reply, shown = talk.ask(prompt, images, sampling=SHORT), shown + images
        whole = chat.prompt(conversation([*pairs, (prompt, "?")], shown))
        assert reply.token_ids == plain.generate(chat.model, whole, 10)
        assert number not in (1, 2) or tokens_read[-1] <= len(whole.ids) - tokens_read[0]
        pairs.append((prompt, reply.text))


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_a_stream_answers_as_if_it_had_read_all_frames_at_once(chat, tokens_read, system):
    chat = Chat(chat.model, chat.description, system)
    stream = VideoStream(chat)
    for count, frame in enumerate(FRAMES, 1):
        stream.add_frame(frame)
        assert count == 1 or tokens_read[-1] == 6 + 3
        expected = chat.ask("What moves?", videos=[FRAMES[:count]], sampling=SHORT)
        assert stream.ask("What moves?", SHORT) == expected
        assert "".join(stream.stream("What moves?", SHORT)) == expected.text


def test_timed_frames_have_a_videos_stamps_and_the_first_frames_size(chat):
    stream, larger = VideoStream(chat), Image.new("RGB", (300, 100), "red")
    stream.add_frame(FRAMES[0], 0)
    stream.add_frame(larger, 61.5)
    text = "[00:00.00]:<image>\n[01:01.50]:<image>\nWhat?"
    assert stream.ask("What?", SHORT) == chat.ask(text, [FRAMES[0], larger.resize((96, 64))], sampling=SHORT)
    with pytest.raises(UserError, match="in order"):
        stream.add_frame(larger, 3)


def test_a_full_stream_refuses_frames_and_still_answers(monkeypatch, chat):
    monkeypatch.setattr(live, "context_of", lambda description: live.QUESTION_ROOM + 30)
    stream = VideoStream(chat)
    with pytest.raises(ContextFull, match="Start a new one"):
        for frame in FRAMES:
            stream.add_frame(frame)
    assert stream.ask("What?", SHORT) == chat.ask("What?", videos=[FRAMES[: stream.frames]], sampling=SHORT)


def test_an_answer_does_not_go_on_over_a_new_frame(chat):
    stream = VideoStream(chat)
    stream.add_frame(FRAMES[0])
    next(answer := stream.stream("What?", Sampling(50)))
    stream.add_frame(FRAMES[1])
    with pytest.raises(UserError, match="Ask again"):
        list(answer)
    assert stream.ask("What?", SHORT) == chat.ask("What?", videos=[FRAMES[:2]], sampling=SHORT)


def test_an_answer_does_not_go_on_over_a_new_question(chat):
    talk = Conversation(chat)
    next(answer := talk.stream("What?", sampling=Sampling(50)))
    talk.ask("Why?", sampling=SHORT)
    with pytest.raises(UserError, match="Ask again"):
        list(answer)
    assert talk.replies == [chat.ask("Why?", sampling=SHORT)]


def test_the_command_holds_a_conversation_on_stdin(monkeypatch, chat):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n\nWhy?\n"))
    first, second = map(json.loads, succeed("chat", CHECKPOINT, "--json", "--max-new-tokens=10").out.splitlines())
    said = ("Hi", first["text"], "Why?", "?")
    record = Record(
        "", tuple(Turn(role, (text,)) for role, text in zip([Role.user, Role.assistant] * 2, said, strict=True))
    )
    assert second["token_ids"] == plain.generate(chat.model, chat.prompt(record), 10)


def test_bad_input_gets_one_line(tmp_path):
    (tmp_path / "sft" / "final").mkdir(parents=True)
    for words, cause in [
        ((CHECKPOINT, "--image", tmp_path / "no.png"), "no.png does not exist"),
        ((CHECKPOINT, "--image", CHECKPOINT / "config.json"), "is not an image"),
        ((tmp_path,), f"Did you mean {tmp_path / 'sft' / 'final'}?"),
        ((tmp_path / "no" / "such",), "is not a folder"),
        ((CHECKPOINT, "--prompt", "很" * 50_000), "the context is 40960"),
        ((CHECKPOINT, "--top-p", 7), "top_p=7.0 must be"),
    ]:
        error = fail("chat", "--prompt", "Hi", *words)
        assert cause in error and error.count("\n") == 1


def test_the_api_needs_no_training_or_storage_libraries():
    absent = ["deepspeed", "hydra", "omegaconf", "wandb", "av", "fsspec", "braceexpand", "webdataset", "simplejpeg"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from neo_train.infer import Chat\n"
    code += f"import PIL.Image; Chat.load({str(CHECKPOINT)!r}).ask('Hi', [PIL.Image.new('RGB', (9, 9))])"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
