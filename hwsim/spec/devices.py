"""Moved to hwsim.spec.analog."""

import sys

from hwsim.spec import analog
from hwsim.spec.analog import Device as Device
from hwsim.spec.analog import register_device as register_device
from hwsim.spec.analog import registered_devices as registered_devices

sys.modules[__name__] = analog
