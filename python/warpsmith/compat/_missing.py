"""Names that a peer has and its stand-in lacks."""

from typing import NoReturn


class NotOffered(NotImplementedError, AttributeError):
    """Also an AttributeError, so that `hasattr` can be asked."""


def refuse(name: str) -> NoReturn:
    raise NotOffered(f"{name} is not offered by warpsmith.compat")


class _Refusing(type):
    def __getattr__(cls, name: str) -> NoReturn:
        refuse(f"{cls.__name__}.{name}")


class StandIn(metaclass=_Refusing):
    """Whatever a subclass lacks is refused by name."""

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"{type(self).__name__}.{name}")
