import subprocess
import sys

import pytest
import yaml

from neo_train.compose import flat_settings, load_config, sources_of
from neo_train.config import Config, Part
from neo_train.errors import UserError
from neo_train.files import shipped
from neo_train.recipes import load_recipe
from tests.helpers import ROOT, fail, succeed


def config_of(*overrides, **options):
    return load_config(["run.dir=x", *overrides], **options)


def test_the_stages_have_the_papers_values():
    pretrain, midtrain, sft = stages = [config_of(f"stage={name}") for name in ("pretrain", "midtrain", "sft")]
    assert [(c.optim.lr, c.optim.final_lr_share, c.stage.samples) for c in stages] == [
        (2e-4, 0.1, 20e6),
        (5e-5, 0.2, 60e6),
        (5e-5, 0.1, 6e6),
    ]
    assert [(c.data.min_pixels, c.data.max_pixels, c.data.max_frames) for c in stages] == [
        (256**2, 1024**2, 0),
        *[(256**2, 4096**2, 128)] * 2,
    ]
    assert set(pretrain.stage.trains) == set(Part) - {Part.backbone, Part.encoder}
    assert set(midtrain.stage.trains) == set(sft.stage.trains) == set(Part) - {Part.encoder}
    assert (midtrain.train.contexts[0], midtrain.train.contexts[-1]) == (16 * 1024, 36 * 1024)
    for config in stages:
        assert sum(source.weight for source in config.data.mixture) * 1e6 == pytest.approx(config.stage.samples)
        assert all(
            load_recipe(source.name).licence and source.shards == f"data/{source.name}" for source in sources_of(config)
        )


def test_every_recipe_says_where_its_data_comes_from():
    recipes = [load_recipe(path.stem) for path in (shipped("data_recipes") / "sources").glob("*.yaml")]
    assert recipes and all(recipe.origin and recipe.licence and recipe.format for recipe in recipes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("+optim.lrr=1", "There is no setting optim.lrr"),
        ("+nonsense=1", "There is no setting nonsense"),
        ("optim.lr=fast", "optim.lr"),
        ("optim.lr=nan", "optim.lr=nan must be"),
        ("train.steps=0", "train.steps=0 must be above 0"),
        ("train.steps=5 train.epochs=1", "each give the run's length"),
        ("train.epochs=1", "no epochs"),
        ("train.context=[8,4]", "must rise"),
        ("engine.zero_stage=0", "1, 2 or 3"),
        ("engine.precision=fp16", "engine.precision"),
        ("engine.sequence_parallel=3", "must divide"),
        ("stage=pretrian", "pretrain"),
        ("stage.trains=[prebuffer]", "pre_buffer"),
        ("stage.name=../x", "plain folder name"),
        ("data.max_pixels=512", "areas"),
        ("data.mixture=[{name:a,weight:1},{name:b}]", "Give all or none"),
        ("data.mixture=[{name:a,wieght:1}]", "wieght"),
        ("data.shards=a.tar b.tar", "put it in quotes"),
        ("data.shards=", "data.shards"),
        ("train.context=[1,", "train.context"),
    ],
)
def test_a_wrong_setting_is_named_in_one_line(tmp_path, overrides, message):
    error = fail("train", f"run.dir={tmp_path}/run", *overrides.split())
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_the_run_folder_is_required():
    assert "run.dir is required" in fail("train")


def test_a_wrong_setting_fails_before_torch_is_imported():
    code = "import sys; from neo_train.cli import main; main(['train', 'optim.lrr=1']); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    "path", ["a/{000..009}.tar", "my data/é (1)/*.tar", "it's,here=1", "s3://b/{a,b}.tar", "007", "a\\b\\"]
)
def test_paths_need_no_hydra_quoting(path):
    assert config_of(f"data.shards={path}").data.shards == path


def test_cfg_prints_the_resolved_config_under_any_launcher():
    printed = yaml.safe_load(succeed("--local_rank=0", "train", "stage=sft", "--cfg").out)
    assert printed["train"]["context"] == [36_864] and printed["model"]["backbone"] == "Qwen/Qwen3-1.7B-Base"
    assert yaml.safe_load(succeed("train", "--cfg", "stage=sft").out) == printed


def test_a_users_own_stage_builds_on_ours(tmp_path):
    (tmp_path / "stage").mkdir()
    mine = tmp_path / "stage" / "mine.yaml"
    mine.write_text(
        "# @package _global_\ndefaults:\n  - sft\nstage:\n  name: mine\ndata:\n  mixture:\n    - {name: a}\n"
    )
    config = config_of("stage=mine", config_dir=tmp_path)
    assert (config.stage.name, config.stage.after, [source.name for source in config.data.mixture]) == (
        "mine",
        "midtrain",
        ["a"],
    )
    mine.rename(mine.with_name("sft.yaml"))
    assert "Rename it" in fail("train", "stage=sft", "--config-dir", tmp_path)


def own_config(folder, files, *overrides):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return config_of("stage=mine", *overrides, config_dir=folder)


@pytest.mark.parametrize("top", ["", "\ufeff# @package _global_\r\n", "# Mine\n# @package _global_\n", "---\n"])
@pytest.mark.parametrize("suffix", ["yaml", "yml"])
def test_a_stage_reads_the_same_however_it_was_typed(tmp_path, top, suffix):
    text = top + "defaults: [sft]\nlora:\nengine.zero_stage: 2\ndata:\n  prompt: Write \\${x}\n"
    expected = config_of("stage=sft", "stage.name=mine", "engine.zero_stage=2")
    expected.data.prompt = "Write ${x}"
    assert own_config(tmp_path, {f"stage/mine.{suffix}": text}) == expected


def test_the_command_line_outranks_a_users_stage_and_that_outranks_the_default_model(tmp_path):
    files = {
        "stage/base.yaml": "defaults: [sft, {override /model: neo_9b}]\nengine: {zero_stage: 3}\noptim: {lr: 1}",
        "stage/mine.yaml": "defaults: [base]\nmodel: {backbone: my/own}\nvision: {design: gated}\noptim: {lr: 2}",
        "model/small.yaml": "patch_channels: 8",
        "mixtures/b.yaml": "mixture: [{name: b}]",
        "k8s/job.yaml": "a: 1\n---\nb: 2",
    }
    config = own_config(tmp_path, files)
    assert (config.model.backbone, config.model.default_pre_buffer_layers) == ("my/own", 6)
    assert (config.engine.zero_stage, config.optim.lr, config.vision.design) == (3, 2, "gated")
    config = own_config(tmp_path, files, "optim.lr=3", "model=small", "vision=projector", "+mixtures@data=b")
    assert (config.optim.lr, config.model.patch_channels, config.vision.design) == (3, 8, "projector")
    assert [source.name for source in config.data.mixture] == ["b"] and config.stage.name == "mine"
    assert "Could not find" in fail("train", "stage=mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [mine]", "lists itself"),
        ("defaults: [sft]\nstage: {name: sft, after: sft}", "from itself"),
        ("data: {shards: a, mixture: [{name: b}]}", "would be ignored"),
        ("train: {context: 8192}", "train.context: .* in brackets"),
        ("lora: 16", "stage/mine.* takes settings"),
        ("data:\n  prompt: ${x}", r"data.prompt: .* write \\\$"),
        ("train:\n\tsteps: 1", r"mine.yaml.* line 2"),
        ("optimm: {lr: 1}\ntrain: {steps: 1}", "no setting optimm"),
    ],
)
def test_a_wrong_stage_file_is_explained(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        own_config(tmp_path, {"stage/mine.yaml": text})


def test_the_settings_page_lists_every_setting():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [line.split("`")[1] for line in page.splitlines() if line.startswith("| `")][
        : len(flat_settings(Config()))
    ] == list(flat_settings(Config()))
