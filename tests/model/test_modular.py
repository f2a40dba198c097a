"""The encoder-based baselines, and the native model's ablations."""

import json

import numpy as np
import pytest
import torch
import transformers

from neo_train.compose import load_config
from neo_train.config import Part
from neo_train.data.collate import collate
from neo_train.infer import Chat, Conversation, Question, Sampling, VideoStream
from neo_train.infer.checkpoint import load_model
from neo_train.model.neo import Neo
from neo_train.model.parts import parts
from neo_train.model.weights import materialize
from neo_train.train.start import starting_point
from tests import plain
from tests.helpers import (
    CHECKPOINT,
    conversations,
    dialogue,
    fail,
    final_weights,
    image_bytes,
    metrics,
    on_ranks,
    read_lines,
    settings,
    succeed,
    train,
    video,
    write_shards,
)  # fmt: skip

DESIGNS = {
    "projector": ["vision=projector", "vision.tiles=2", "vision.merge=true"],
    "resampler": ["vision=resampler", "vision.queries=3"],
    "gated": ["vision=gated", "vision.queries=3", "vision.gate_every=1"],
}
ABLATIONS = {
    "no_hw": ["model.spatial_qk=false"],
    "causal": ["model.causal_images=true"],
    "flat": ["model.pre_buffer_layers=0"],
}
SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 14}
PICTURES = [image_bytes(80, 120, seed) for seed in range(3)]


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.detach().add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def saved_encoder(folder, family="CLIPVision", side=56):
    inner = {} if family == "Dinov2" else {"intermediate_size": 48}
    config = getattr(transformers, f"{family}Config")(**SIZES, **inner, image_size=side)
    (model := randomized(getattr(transformers, f"{family}Model")(config))).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3] * 3})
    )
    return model


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    saved_encoder(folder := tmp_path_factory.mktemp("encoder"))
    return folder


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("backbone"), load_config(["model=tiny", "run.dir=x"]).model.backbone_config
    (model := randomized(transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes)))).save_pretrained(folder)
    Chat.load(CHECKPOINT).tokenizer.of_bytes().save(folder)
    return model, folder


def new_chat(*overrides):
    description, weights, _ = starting_point(load_config(["model=tiny", "run.dir=unused", *overrides]))
    materialize(model := Neo(description.arch), weights, torch.device("cpu"), torch.float32)
    return Chat(model, description)


def packed(chat, *questions):
    prompts = [chat.prompt(question.record()) for question in questions]
    return collate(prompts, sum(len(prompt.ids) for prompt in prompts))


def normalised(views, spec):
    return ((views / 255 - torch.tensor(spec.mean)) / torch.tensor(spec.std)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("overrides", "side", "tokens"),
    [
        (["vision=projector"], 672, 576),
        (["vision=projector", "vision.tiles=2"], 672, 2880),
        (["vision=projector", "vision.tiles=2"], 300, 576),
        (["vision=projector", "vision.merge=true"], 336, 144),
        *((["vision=resampler", f"vision.queries={count}"], 672, count) for count in (32, 64, 256)),
    ],
)
def test_token_counts_are_the_published_ones(encoder, overrides, side, tokens):
    chat = new_chat(f"vision.encoder={encoder}", "vision.side=336", *overrides)
    batch = packed(chat, Question("Hi", [image_bytes(side, side)]))
    assert len(batch.visual_rows) == tokens and chat.model.embed(batch).isfinite().all()


@pytest.mark.parametrize("side", [56, 84])
@pytest.mark.parametrize("family", ["SiglipVision", "CLIPVision", "Dinov2"])
def test_the_encoder_gives_transformers_features(tmp_path, family, side):
    theirs = saved_encoder(tmp_path, family)
    ours = new_chat("vision=projector", f"vision.encoder={tmp_path}", f"vision.side={side}").model.vision_model.encoder
    views = torch.randint(256, (2, side, side, 3), dtype=torch.uint8)
    options = {} if family == "Dinov2" else {"interpolate_pos_encoding": True}
    expected = theirs(normalised(views, ours.spec), output_hidden_states=True, **options).hidden_states[-2]
    torch.testing.assert_close(ours(views), expected[:, -((side // 14) ** 2) :], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/siglip-base-patch16-224"])
@torch.no_grad()
def test_real_encoders_give_transformers_features(name):
    ours = new_chat("vision=projector", f"vision.encoder={name}").model.vision_model.encoder
    theirs = (transformers.SiglipVisionModel if "siglip" in name else transformers.AutoModel).from_pretrained(name)
    views = torch.randint(256, (1, 224, 224, 3), dtype=torch.uint8)
    expected = theirs(normalised(views, ours.spec), output_hidden_states=True).hidden_states[-2]
    torch.testing.assert_close(ours(views), expected[:, -(ours.spec.grid**2) :], atol=2e-3, rtol=1e-3)


def test_the_projector_model_gives_the_logits_of_transformers_llava(tmp_path, backbone):
    (text, folder), tower = backbone, saved_encoder(tmp_path)
    chat = new_chat("vision=projector", f"vision.encoder={tmp_path}", f"model.backbone={folder}")
    config = transformers.LlavaConfig(
        vision_config=tower.config,
        text_config=text.config,
        image_token_index=chat.tokenizer.image_context,
        tie_word_embeddings=False,
    )
    llava, connector = (
        transformers.LlavaForConditionalGeneration(config).eval(),
        randomized(chat.model.vision_model.connector),
    )
    llava.model.vision_tower, llava.model.language_model, llava.lm_head = tower, text.model, text.lm_head
    llava.model.multi_modal_projector.linear_1, llava.model.multi_modal_projector.linear_2 = (
        connector.first,
        connector.second,
    )
    batch = packed(chat, Question("Is <image> like <image>?", PICTURES[:2]))
    expected = llava(input_ids=batch.input_ids[None], pixel_values=normalised(batch.pixels, chat.model.arch.modular))
    torch.testing.assert_close(plain.logits(chat.model, batch), expected.logits[0], atol=1e-4, rtol=0)


def test_the_gated_model_starts_as_its_backbone(encoder, backbone):
    chat = new_chat(*DESIGNS["gated"], f"vision.encoder={encoder}", f"model.backbone={backbone[1]}")
    batch = packed(chat, Question("Is <image> like <image>?", PICTURES[:2]))
    torch.testing.assert_close(
        plain.logits(chat.model, batch), backbone[0](batch.input_ids[None]).logits[0], atol=1e-4, rtol=0
    )


def test_a_gated_token_sees_only_the_latest_image_of_its_sample(monkeypatch, encoder):
    monkeypatch.setattr("neo_train.model.modular.connectors.TILE", 16)
    chat = new_chat(*DESIGNS["gated"], f"vision.encoder={encoder}")
    vision = randomized(chat.model).vision_model
    batch = packed(
        chat, Question("Is <image> like <image>?", PICTURES[:2]), Question("No"), Question("<image>", PICTURES[2:])
    )
    x, starts, rows = torch.randn(len(batch.unit), 64), batch.key_start.unique().tolist(), batch.visual_rows.tolist()
    before = vision.sight(batch).before(0, x)
    for number, (first, stop) in enumerate(zip(rows, (rows[1], starts[1], len(x)), strict=True)):
        batch.pixels[number] //= 2
        before, changed = (after := vision.sight(batch).before(0, x)), (after - before).abs().amax(1) > 1e-6
        assert changed.nonzero()[:, 0].tolist() == list(range(first, stop))


@pytest.mark.parametrize("name", [*DESIGNS, *ABLATIONS])
def test_every_way_of_asking_agrees_with_plain_generation(encoder, name):
    chat = new_chat(
        *(ABLATIONS.get(name) or [*DESIGNS[name], f"vision.encoder={encoder}"]),
        "data.min_pixels=4096",
        "data.max_frames=8",
    )
    randomized(chat.model)
    questions = [Question("Hi"), Question("<image> or <image>?", PICTURES[:2]), Question("What?", videos=[PICTURES])]
    questions += [Question("Why?", videos=[PICTURES]), Question("Why?", PICTURES[:1])]  # the first shares its frames
    expected = [plain.generate(chat.model, chat.prompt(question.record()), 6) for question in questions]
    assert [reply.token_ids for reply in chat.ask_all(questions, Sampling(6))] == expected
    stream, talk = VideoStream(chat), Conversation(chat)
    for picture in PICTURES:
        stream.add_frame(picture)
        reply = stream.ask("What?", Sampling(6))
    assert reply.token_ids == expected[2]
    talk.ask("What?", PICTURES[:1], sampling=Sampling(2))
    whole = chat.prompt(type(record := Question("Why?").record())("", (*talk.turns, *record.turns)))
    assert talk.ask("Why?", sampling=Sampling(6)).token_ids == plain.generate(chat.model, whole, 6)


def test_the_ablations_remove_what_they_name():
    assert not any("_hw" in name for name in new_chat(*ABLATIONS["no_hw"]).model.state_dict())
    for overrides, looks_ahead in (([], True), (ABLATIONS["causal"], False)):
        batch = packed(chat := new_chat(*overrides), Question("Hi", PICTURES[:1]))
        batch = type(batch)(**vars(batch) | {"target_rows": batch.visual_rows[:1], "targets": torch.tensor([0])})
        before = chat.model(batch)
        batch.pixels[-1] //= 2
        assert torch.equal(before, chat.model(batch)) != looks_ahead


@pytest.fixture(scope="module")
def with_video(tmp_path_factory):
    clips = [dialogue(f"clip{n}", [video(frames=10), "Which way?"]) for n in range(2)]
    return write_shards(tmp_path_factory.mktemp("with_video"), [*conversations(12), *clips])


def command(folder, data, encoder, name, *overrides):
    new = ["init_from=null", "model.pre_buffer_layers=null", "data.max_frames=2", f"vision.encoder={encoder}"]
    return settings(folder, data, *new, *DESIGNS[name], "train.pack_tokens=400", *overrides)


@pytest.mark.parametrize("name", DESIGNS)
def test_a_design_goes_through_the_stages_and_every_command(with_video, encoder, tmp_path, name):
    first = command(
        tmp_path, with_video, encoder, name, "stage=pretrain", "train.context=[300,400]", "train.pack_tokens=null"
    )
    _, start, _ = starting_point(load_config(first))
    succeed("train", *first)
    trained, part = final_weights(tmp_path, "pretrain"), parts(load_model(str(tmp_path / "pretrain/final"))[0])
    assert {part[key] for key, lazy in start.items() if not torch.equal(lazy.read(), trained[key])} == {Part.connector}

    second = command(tmp_path, with_video, encoder, name, "stage=midtrain")
    assert "not made with vision.side=28" in fail("plan", *second, "vision.side=28")
    figures = json.loads(succeed("plan", *second, "--json").out)
    succeed("train", *second)
    assert figures["tokens"] == pytest.approx(sum(metrics(tmp_path, "tokens", "midtrain")), rel=0.02)
    changed = {part[key] for key, x in final_weights(tmp_path, "midtrain").items() if not torch.equal(x, trained[key])}
    assert changed == {Part.connector, Part.backbone} and not any(metrics(tmp_path, "skipped", "midtrain"))

    final = tmp_path / "midtrain/final"
    scores = [json.loads(line) for line in succeed("score", final, with_video).out.splitlines()]
    assert len(scores) == 14 and np.isfinite([score["nll"] for score in scores]).all()
    succeed("eval", final, with_video, "--max-new-tokens=2")
    assert not any(line["error"] for line in read_lines(next(tmp_path.glob("midtrain/eval/*/predictions.jsonl"))))
    (tmp_path / "a.png").write_bytes(PICTURES[0])
    succeed("chat", final, "--prompt", "Hi", "--image", tmp_path / "a.png", "--max-new-tokens=2")
    succeed("inspect", *second, "--out", tmp_path / "page.html")


def test_a_trained_encoder_resumes_on_two_ranks_under_any_zero_stage(with_video, encoder, tmp_path):
    def of(run, name, *overrides):
        trains = ["stage=pretrain", "stage.trains=[encoder,connector]", "train.packs_per_step=3", "train.steps=3"]
        return command(tmp_path / run / name, with_video, encoder, name, *trains, *overrides)

    resumed = ["engine.zero_stage=3", "engine.recompute_layers=1"]
    on_ranks(2, [each for name in DESIGNS for each in ([1, *of("two", name)], of("two", name, *resumed))], tmp_path)
    for name in DESIGNS:
        succeed("train", *of("one", name))
        for metric in ("loss", "grad_norm"):
            one, two = (metrics(tmp_path / run / name, metric, "pretrain") for run in ("one", "two"))
            assert two == pytest.approx(one, rel=1e-4)


def test_a_setting_that_would_be_ignored_is_refused(mixed_shards, encoder, tmp_path):
    for overrides, cause in [
        (["vision.tiles=2"], "vision.tiles does not apply"),
        (["vision=gated", "vision.merge=true", "model.pre_buffer_layers=null"], "vision.merge does not apply"),
        (["vision=projector", "model.pre_buffer_layers=null"], "was not made with vision=projector"),
        (["model.causal_images=true"], "was not made with model.causal_images"),
    ]:
        assert cause in fail("train", *settings(tmp_path, mixed_shards, *overrides))
    assert "not one of siglip" in fail("train", *command(tmp_path, mixed_shards, CHECKPOINT, "gated", "stage=pretrain"))
    train(
        tmp_path,
        mixed_shards,
        "stage.trains=[patch_embed,pre_buffer,spatial_qk,backbone]",
        "model.pre_buffer_layers=null",
    )
