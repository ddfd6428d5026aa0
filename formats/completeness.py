"""Moved to hwsim.formats.registry."""

from hwsim.formats.registry import check_complete as check_complete
