"""The hyperparameters of policy selection."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EstimationConfig:
    """How mean returns are estimated.

    Attributes:
        fold_count: folds for cross-fitting the regression on the initial observation.
        max_feature_count: columns of the initial observation that the regression uses.
        quadratic_component_count: leading principal components whose products are features too.
        prior_degrees_of_freedom: weight of the typical variance in each candidate's own.
        block_size: consecutive episodes that form a block where initial states are not shared.
        outlier_fence: interquartile ranges beyond a quartile at which a return is an outlier (Tukey's "far out").
        min_continuation_rate: fraction of episodes that start in the previous final state, above which the system is
            treated as continuing.
        diagnostic_level: significance level of the tests for carry-over and for differing initial states.
    """

    fold_count: int = 10
    max_feature_count: int = 32
    quadratic_component_count: int = 6
    prior_degrees_of_freedom: float = 3.0
    block_size: int = 8
    outlier_fence: float = 3.0
    min_continuation_rate: float = 0.8
    diagnostic_level: float = 0.001


@dataclass(frozen=True)
class SelectionConfig:
    """How evaluation episodes are allocated, and what they must show.

    Attributes:
        selection_z: standard errors by which a learned policy must lead the baseline to be returned.
        elimination_z: standard errors by which a candidate must trail to get no more evaluation episodes.
        indifference: difference, in standard deviations of a return, that is not worth resolving.
        significance_level: probability that a run ever claims a gain that does not exist.
        min_pair_count, max_pair_count: of an improvement test that can prove a gain.
        evaluation_share: fraction of the steps for evaluation, if the learner leads the base policies.
        base_share: the largest fraction of the steps for forced exploration of the base policies.
        min_training_share: fraction of the steps that training gets even if the learner does not lead.
        screening_share: fraction of an evaluation round for choosing the candidate to test.
        growth_factor: of the training steps between evaluation rounds, and of a sample between interim analyses.
        regret_scale: c in the regret budget c √n, in units of the root mean square regret of an episode.
    """

    estimation: EstimationConfig = EstimationConfig()
    selection_z: float = 1.0
    elimination_z: float = 2.0
    indifference: float = 0.05
    significance_level: float = 0.02
    min_pair_count: int = 4
    max_pair_count: int = 2000
    evaluation_share: float = 0.2
    base_share: float = 0.06
    min_training_share: float = 0.4
    screening_share: float = 0.15
    growth_factor: float = 1.5
    regret_scale: float = 3.0
