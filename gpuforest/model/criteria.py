"""The split criteria, one record each.

To add a criterion, add its record here, and its formulas to backends/cpu/criteria.py and
kernels/criteria.cuh. Other code reads the fields of the record and compares no name or ID.
"""

import math
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

# The IDs that compiled code dispatches on. The kernels define the same constants.
NO_TARGET, GINI, ENTROPY, GAIN_RATIO, SQUARED_ERROR, POISSON, ABSOLUTE_ERROR = range(7)


class Task(Enum):
    UNSUPERVISED = auto()
    CLASSIFICATION = auto()
    REGRESSION = auto()


class GainFormula(IntEnum):
    """How the gain of a split follows from the weight w and the mean m of each child."""

    NONE = 0  # it does not follow from the means
    SQUARED_DISTANCE = 1  # the sum of w * (m - parent_mean)**2
    LOG_RATIO = 2  # the sum of w * m * log(m / parent_mean)


@dataclass(frozen=True, kw_only=True)
class Criterion:
    """The properties of a split criterion that code outside the scoring loops depends on."""

    name: str | None  # the value of `Forest.criterion`, and therefore part of the file format
    id: int
    task: Task
    gain_formula: GainFormula
    gain_scale: float = 1.0  # converts the result of `gain_formula` to the unit of the impurity
    aliases: tuple[str, ...] = ()  # other values that the `criterion` parameter accepts
    # If scikit-learn lacks the criterion: the name of its criterion with the same impurity.
    sklearn_equivalent: str | None = None
    has_gpu_kernel: bool = True
    # Node values are medians. They do not follow from the leaves, so splits store their own.
    uses_medians: bool = False
    # Targets must be non-negative with a positive sum. Shifting them would change the score.
    requires_nonnegative_targets: bool = False
    uses_entropy_terms: bool = False  # its scores read a lookup table of weight * log2(weight)

    @property
    def is_classification(self) -> bool:
        return self.task is Task.CLASSIFICATION

    @property
    def is_supervised(self) -> bool:
        return self.task is not Task.UNSUPERVISED

    @property
    def sklearn_name(self) -> str | None:
        """The name that scikit-learn has for this impurity, if any. `to_sklearn` checks it."""
        return self.sklearn_equivalent or self.name


CRITERIA = (
    # Accepts the first valid random split, as in an isolation forest.
    Criterion(name=None, id=NO_TARGET, task=Task.UNSUPERVISED, gain_formula=GainFormula.NONE),
    Criterion(
        name="gini",
        id=GINI,
        task=Task.CLASSIFICATION,
        gain_formula=GainFormula.SQUARED_DISTANCE,  # the squared error of the class proportions
    ),
    Criterion(
        name="entropy",
        id=ENTROPY,
        task=Task.CLASSIFICATION,
        gain_formula=GainFormula.LOG_RATIO,
        gain_scale=1 / math.log(2),
        aliases=("log_loss",),
        uses_entropy_terms=True,
    ),
    Criterion(
        name="gain_ratio",
        id=GAIN_RATIO,
        task=Task.CLASSIFICATION,
        gain_formula=GainFormula.LOG_RATIO,
        gain_scale=1 / math.log(2),
        sklearn_equivalent="entropy",
        uses_entropy_terms=True,
    ),
    Criterion(
        name="squared_error",
        id=SQUARED_ERROR,
        task=Task.REGRESSION,
        gain_formula=GainFormula.SQUARED_DISTANCE,
        aliases=("friedman_mse",),
    ),
    Criterion(
        name="poisson",
        id=POISSON,
        task=Task.REGRESSION,
        gain_formula=GainFormula.LOG_RATIO,
        requires_nonnegative_targets=True,
    ),
    Criterion(
        name="absolute_error",
        id=ABSOLUTE_ERROR,
        task=Task.REGRESSION,
        gain_formula=GainFormula.NONE,
        has_gpu_kernel=False,
        uses_medians=True,
    ),
)
CRITERION_NAMES = tuple(criterion.name for criterion in CRITERIA)  # without the aliases


def get_criterion(name: str | None) -> Criterion:
    """Return the criterion with this name or alias, or raise ValueError."""
    for criterion in CRITERIA:
        if name == criterion.name or name in criterion.aliases:
            return criterion
    raise ValueError(f"criterion={name!r} is not supported; expected one of {CRITERION_NAMES}.")


def get_criterion_by_id(criterion_id: int) -> Criterion:
    """Return the criterion with this ID, or raise ValueError."""
    for criterion in CRITERIA:
        if criterion.id == criterion_id:
            return criterion
    raise ValueError(f"No criterion has id={criterion_id}.")


def get_criterion_options(task: Task) -> set[str]:
    """Return the names and aliases that an estimator for `task` accepts as `criterion`."""
    return {
        name
        for criterion in CRITERIA
        for name in (criterion.name, *criterion.aliases)
        if criterion.task is task and name is not None
    }
