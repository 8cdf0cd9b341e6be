"""Finds a run's teacher, and refuses one that cannot teach its student."""

import logging

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.fields import FULL
from flaxmodels.configs.run import REQUIRED, RunConfig
from flaxmodels.errors import UserError
from flaxmodels.io.folders import open_folder
from flaxmodels.loading.accounting import head_name
from flaxmodels.models import Model, head_of, model_class
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.frozen import Frozen, read_config
from flaxmodels.train.model_configs import described_config

_logger = logging.getLogger(__name__)


def frozen(source: str, student: Model, config: ModelConfig | None = None) -> Frozen:
    """Returns the teacher at `source`, computing as `student` does. No weight is read yet."""
    if source == REQUIRED:
        raise UserError("Set objective.teacher to a checkpoint or, for a plan, to a preset.")
    config = config or described_config(source)
    _check_same_size(config, student.config)
    module = model_class(config, head_name(student))
    return Frozen(source, module(config, student.dtype, student.attention))


def fitted_student(
    config: RunConfig, student: ModelConfig, tokenizer: Tokenizer, head: str
) -> ModelConfig:
    """Returns the `student`'s config, or refuses the teacher that the run's `config` names.

    The teacher must have a trained `head` and the vocabulary of `tokenizer`. A new student takes
    the size of the teacher's table, padding included.
    """
    source = str(config.teacher)
    teacher, folder = read_config(source), open_folder(source)
    # `load` would draw a missing head at random.
    if head not in map(head_of, teacher.architectures):
        found = ", ".join(teacher.architectures) or "no architectures"
        raise UserError(f"The teacher needs a trained {head} head, but {source} has {found}.")
    if teacher.is_causal != student.is_causal:
        raise UserError(f"The teacher {source} needs is_causal={student.is_causal}.")
    if config.data.length > teacher.max_position_embeddings:
        raise UserError(
            f"data.length={config.data.length} is above the teacher's max_position_embeddings, "
            f"{teacher.max_position_embeddings}."
        )
    if folder.has("tokenizer.json"):
        _check_same_tokens(source, Tokenizer.from_folder(folder), tokenizer)
    else:
        _logger.warning(f"{source} has no tokenizer.json, so only its vocab_size is checked.")
    theirs, ours = (each.rope(FULL)["rope_theta"] for each in (teacher, student))
    if teacher.model_type == student.model_type and theirs < ours:
        _logger.warning(
            f"The teacher's global RoPE base is {theirs:,.0f}, below the student's {ours:,.0f}. "
            f"Was {source} trained on rows of {config.data.length:,} tokens?"
        )
    if not (config.init or config.branch):
        student = student.replace(vocab_size=max(teacher.vocab_size, len(tokenizer)))
    _check_same_size(teacher, student)
    return student


def _check_same_size(teacher: ModelConfig, student: ModelConfig) -> None:
    if teacher.vocab_size != student.vocab_size:
        raise UserError(
            f"The teacher's vocab_size is {teacher.vocab_size}, and the student's "
            f"{student.vocab_size}. They must share one vocabulary."
        )


def _check_same_tokens(source: str, teachers: Tokenizer, students: Tokenizer) -> None:
    theirs, ours = (
        {index: token for token, index in each.get_vocab().items()} for each in (teachers, students)
    )
    if differing := [index for index in theirs | ours if theirs.get(index) != ours.get(index)]:
        first = min(differing)
        raise UserError(
            f"The teacher {source} has another vocabulary: its id {first} is "
            f"{theirs.get(first)!r}, and the student's {ours.get(first)!r}."
        )
