"""A GGUF's defaults for sampling, by the names that generation_config.json gives them."""

from pydantic import BaseModel, Field

from lowering.text.files import Document, reading


class _Sampling(BaseModel):
    temperature: float | None = Field(None, alias="general.sampling.temp")
    top_k: int | None = Field(None, alias="general.sampling.top_k")
    top_p: float | None = Field(None, alias="general.sampling.top_p")
    min_p: float | None = Field(None, alias="general.sampling.min_p")
    repetition_penalty: float | None = Field(None, alias="general.sampling.penalty_repeat")


def read_sampling(origin: str, metadata: Document) -> Document:
    with reading(origin):
        given = _Sampling.model_validate(metadata).model_dump(exclude_none=True)
    if "top_k" in given:  # llama.cpp takes any number below 1 for no limit, and transformers only 0
        given["top_k"] = max(given["top_k"], 0)
    if given.get("temperature", 1) <= 0:
        del given["temperature"]
        return {"do_sample": False, **given}
    # The file has no such switch, because llama.cpp samples unless the temperature is 0.
    return {"do_sample": True, **given} if given.keys() - {"repetition_penalty"} else given
