"""The gradient noise of this shard's part of the model, measured in a sample of the rounds."""

from collections.abc import Sequence

from psstrategy.goodput.noise import GradientNoise, GradientNoiseEstimator
from psstrategy.server.shard.staged_push import StagedPush
from psstrategy.tables.gradient import Gradient, compute_squared_gradient_norm
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.noise import decode_noise, encode_noise

_DEFAULT_SAMPLING_INTERVAL = 16
_DECAY = 0.9


class GradientNoiseSampler:
    """Only shard 0 receives push metadata, with sample counts and a single worker's noise."""

    def __init__(self) -> None:
        self._requested_interval = _DEFAULT_SAMPLING_INTERVAL
        self._requested_round_count = 0
        self._rounds_since_sample = 0
        self._estimator = GradientNoiseEstimator()
        self._covers_whole_model = False
        self._decayed_sample_count = self._decayed_weight = 0.0

    def set_interval(self, sampling_interval: int, round_count: int) -> None:
        """For the next `round_count` rounds, sample one in every `sampling_interval`."""
        self._requested_interval, self._requested_round_count = sampling_interval, round_count

    @property
    def samples_next_round(self) -> bool:
        is_requested = self._requested_round_count > 0
        interval = self._requested_interval if is_requested else _DEFAULT_SAMPLING_INTERVAL
        return self._rounds_since_sample + 1 >= interval

    def record_round(self, pushes: Sequence[StagedPush], mean: Gradient) -> None:
        """If `samples_next_round` is true, `mean` must include the rows."""
        is_sampled = self.samples_next_round
        self._rounds_since_sample += 1
        self._requested_round_count -= 1
        if len(pushes) == 1:
            if (metadata := pushes[0].metadata).HasField("gradient_noise"):
                noise = decode_noise(metadata.gradient_noise)
                self._record_sample(pushes, noise, covers_whole_model=True)
        elif is_sampled:
            noise = GradientNoise.from_round(
                [push.weight for push in pushes],
                [compute_squared_gradient_norm(push.gradient) for push in pushes],
                compute_squared_gradient_norm(mean),
            )
            self._record_sample(pushes, noise, covers_whole_model=False)

    def get_estimate(self) -> pb.ShardNoiseEstimate | None:
        if (noise := self._estimator.noise) is None:
            return None
        return pb.ShardNoiseEstimate(
            noise=encode_noise(noise),
            covers_whole_model=self._covers_whole_model,
            samples_per_weight=self._decayed_sample_count / self._decayed_weight,
        )

    def _record_sample(
        self, pushes: Sequence[StagedPush], noise: GradientNoise, covers_whole_model: bool
    ) -> None:
        if covers_whole_model != self._covers_whole_model:
            self._covers_whole_model, self._estimator = covers_whole_model, GradientNoiseEstimator()
        weight = sum(push.weight for push in pushes)
        sample_count = sum(sum(push.metadata.sample_counts) for push in pushes)
        self._estimator.record_sample(
            noise, weight, use_fast_decay=self._requested_round_count >= 0
        )
        self._rounds_since_sample = 0
        self._decayed_weight = _DECAY * self._decayed_weight + weight
        self._decayed_sample_count = _DECAY * self._decayed_sample_count + sample_count
