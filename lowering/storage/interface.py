"""All that a runtime needs to know to drive an export's graph, as the manifest records it."""

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from lowering.choices import Provider


class CacheRecord(BaseModel, frozen=True, extra="forbid"):
    """One KV cache: two inputs, and two outputs, of [batch, heads, slots, head_width]."""

    number: NonNegativeInt
    heads: PositiveInt
    head_width: PositiveInt
    ring_window: PositiveInt | None
    """For a ring, the window that it must hold. Any other cache has a slot for each token."""
    rounded: bool = False
    """Whether packed sequences keep it in pools of bytes, which have inputs of their own."""

    @property
    def names(self) -> dict[str, str]:
        """The output that goes with each of its inputs."""
        endings = f"{self.number}.key", f"{self.number}.value"
        return {f"past_key_values.{ending}": f"present.{ending}" for ending in endings}

    @property
    def code_names(self) -> dict[str, str]:
        """The same for its pools of bytes, whose rows have one more place."""
        pairs = self.names.items() if self.rounded else ()
        return {f"{past}_codes": f"{present}_codes" for past, present in pairs}


class Interface(BaseModel, frozen=True, extra="forbid"):
    """What the runtime needs to know of an export's graph, such as its inputs and KV caches.

    A field or a state that this release does not know is refused, and never ignored.
    """

    provider: Provider
    """The execution provider that the graph is made for. Every graph also runs on the CPU's."""
    own_ops: bool
    """Whether the graph calls our ops, which run on our kernels or else on their bodies."""
    inputs: tuple[str, ...]
    """The inputs other than the caches, optional ones included."""
    caches: tuple[CacheRecord, ...]
    states: tuple[()] = ()
    """Recurrent states, which no part has yet."""
    fixed_size_caches: bool
    """Whether the caller allocates the caches. Otherwise each run returns longer ones."""
    spare_slots: NonNegativeInt
    """How many slots a ring has beyond its window, and so how many tokens can be taken back."""
    chunked_batches: bool
    """Whether a batch of several rows can go on by more than one token in a run."""
    exact_steps: bool
    """Whether our kernels give a token the same logits, to the bit, alone or among a few."""
    vocabulary_size: PositiveInt
    maximum_context: PositiveInt
    rope_switch: PositiveInt | None = None
    """A sequence that passes this length has other rotary angles, and needs its cache anew."""
    parameter_count: PositiveInt
    loop_count: PositiveInt
    """With the parameters, this decides how much memory the graph takes without our kernels."""

    @property
    def rings(self) -> dict[int, int]:
        """The window of each cache that is a ring, by the cache's number."""
        return {cache.number: cache.ring_window for cache in self.caches if cache.ring_window}
