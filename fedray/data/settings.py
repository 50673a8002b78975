"""The `data` section of the settings."""

from pydantic import (
    Field,
)

from fedray.base.parts import Section, Side


class Data(Section):
    """Where the images come from."""

    name: str = Field("digits", description="A named set, an `.npz`, a folder, a CSV or `module:function`.")
    root: str | None = Field(None, description="Where named sets are kept: `FEDRAY_DATA`, else `~/.medmnist`.")
    size: Side | None = Field(None, description="Side in pixels. MedMNIST: 28, 64, 128 or 224. Others are resized.")
