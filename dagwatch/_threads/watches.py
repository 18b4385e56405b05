"""The calls of a watch that are the same on both faces."""

from .._model.layout import Layout
from .._model.statistics import Statistics
from .._topic.watches import NamespaceWatch, Watch
from .handle import Face


class FollowingLayout(Face[Watch]):
    @property
    def layout(self) -> Layout:
        """The newest layout. It stays readable while reconnecting, and after a failure."""
        self._portal.refuse_if_inherited()
        return self._core.layout

    @property
    def session_id(self) -> int:
        return self._core.session_id

    def statistics(self) -> Statistics:
        return self._portal.call(self._core.statistics)


class FollowingNames(Face[NamespaceWatch]):
    @property
    def names(self) -> frozenset[str]:
        """The newest set of full topic names."""
        self._portal.refuse_if_inherited()
        return self._core.names

    def statistics(self) -> Statistics:
        return self._portal.call(self._core.statistics)
