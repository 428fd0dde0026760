"""Gradient noise."""

from psstrategy.goodput.noise import GradientNoise
from psstrategy.transport.generated import psstrategy_pb2 as pb


def encode_noise(noise: GradientNoise) -> pb.GradientNoise:
    squared_norm, variance, standard_error = noise
    return pb.GradientNoise(
        squared_norm=squared_norm, variance=variance, standard_error=standard_error
    )


def decode_noise(message: pb.GradientNoise) -> GradientNoise:
    return GradientNoise(message.squared_norm, message.variance, message.standard_error)
