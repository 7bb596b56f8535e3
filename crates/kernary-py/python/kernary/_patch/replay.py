"""A model's forward pass for one more token, as a CUDA graph."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kernary._transformers import attention

from .masks import trusted_masks

IMPLEMENTATIONS = {name: name for name in (attention.NAME, attention.LIKE_SDPA)} | {"sdpa": attention.LIKE_SDPA}
"""The attention that a step has in place of the model's."""

_capturing = threading.Lock()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.streams: dict[torch.device, Any] = {}
        self.graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}
        """The last one on each device. The next takes over its pool of memory, which would otherwise lie idle."""


_thread = _ThreadState()


class Step:
    """A forward pass whose tensors stay in place. The first runs as it is, and the second is captured."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        self.model, self.cache = model, inputs["past_key_values"]
        self.ids, self.positions = inputs["input_ids"].clone(), inputs["position_ids"].clone()
        self.advance: Callable[[Step], Tensor] = Step.rehearse

    def continues(self, inputs: dict[str, Any]) -> bool:
        tensors = inputs["input_ids"], inputs["position_ids"]
        return inputs["past_key_values"] is self.cache and [each.shape for each in tensors] == [
            self.ids.shape,
            self.positions.shape,
        ]

    def run(self, inputs: dict[str, Any]) -> Tensor:
        self.ids.copy_(inputs["input_ids"])
        self.positions.copy_(inputs["position_ids"])
        return self.advance(self)

    def forward(self) -> Tensor:
        raise NotImplementedError

    def logits(self, cache: Any, mask: Any) -> Tensor:
        inputs = {"input_ids": self.ids, "position_ids": self.positions, "attention_mask": mask}
        logits: Tensor = self.model(**inputs, past_key_values=cache, use_cache=True).logits
        return logits

    def alone(self) -> Tensor:
        with our_attention(self.model.config):
            return self.forward()

    def rehearse(self) -> Tensor:
        """Compiles the kernels, and finds out whether anything waits for the device or draws random numbers."""
        with (
            our_attention(self.model.config),
            side_stream(self.ids.device),
            noted_obstacles(self.ids.device) as obstacles,
        ):
            logits = self.forward()
        self.advance = Step.alone if obstacles else Step.capture
        return logits

    def capture(self) -> Tensor:
        graph, device = torch.cuda.CUDAGraph(), self.ids.device
        pool = _thread.graphs[device].pool() if device in _thread.graphs else None
        with our_attention(self.model.config), side_stream(device):
            # `torch.cuda.graph` would collect garbage and empty the allocator's cache.
            with spare_generator(device):
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                logits = self.forward()
            finally:
                graph.capture_end()
        _thread.graphs[device] = graph

        def replay(_: Step) -> Tensor:
            graph.replay()
            return logits

        self.advance = replay
        return replay(self)


@contextmanager
def our_attention(config: Any) -> Iterator[None]:
    """Another thread that runs the model meanwhile gets it too, with the same masks and results."""
    with _capturing, trusted_masks():
        stock = config._attn_implementation
        config._attn_implementation = IMPLEMENTATIONS[stock]
        try:
            yield
        finally:
            config._attn_implementation = stock


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):
        if device not in _thread.streams:
            _thread.streams[device] = torch.cuda.Stream()
        stream, current = _thread.streams[device], torch.cuda.current_stream()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            current.wait_stream(stream)


@contextmanager
def spare_generator(device: torch.device) -> Iterator[None]:
    """Before torch 2.13, no other thread can draw from the generator that a capture began with."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


@contextmanager
def noted_obstacles(device: torch.device) -> Iterator[list[str]]:
    obstacles: list[str] = []
    generator = torch.cuda.default_generators[device.index]
    mode, offset = torch.cuda.get_sync_debug_mode(), generator.get_offset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield obstacles
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    obstacles += ("a wait" for each in caught if "called a synchronizing" in str(each.message))
    obstacles += ["a draw"] * (generator.get_offset() != offset)
