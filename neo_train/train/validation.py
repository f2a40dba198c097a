"""Evaluation during training: `validation.tasks`, answered by the weights as they stand."""

from dataclasses import replace

from neo_train.config import Config, MediaLimits
from neo_train.evaluation.run import answers, gathered, judged, share
from neo_train.evaluation.scores import OVERALL
from neo_train.evaluation.tasks import Task
from neo_train.infer.chat import Chat
from neo_train.infer.checkpoint import Description
from neo_train.infer.generate import Sampling
from neo_train.train.engine import Engine
from neo_train.train.guards import Clock


def task_scores(
    tasks: list[Task], config: Config, engine: Engine, description: Description, clock: Clock
) -> dict[str, float]:
    """Each task's overall row, as metrics."""
    world, sampling = engine.world, Sampling(config.validation.max_new_tokens)
    metrics: dict[str, float] = {}
    if not description.limits.max_frames:  # a stage without video is still asked about it, as its final/ would be
        description = replace(description, limits=replace(description.limits, max_frames=MediaLimits.max_frames))
    with engine.whole_model() as model:
        for task in tasks:
            numbers = share(task.problems, range(len(task.problems)), world)
            batches = clock.watching(answers(Chat(model, description), task.problems, numbers, sampling))
            done = gathered(world, batches)
            metrics |= {f"eval/{task.name}/{name}": value for name, value in judged(task, done)[1][OVERALL].items()}
    return metrics
