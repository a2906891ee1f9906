"""The errors that hpcdev raises. Each message gives the cause, then a remedy."""


class HpcdevError(Exception):
    """Base of every error."""


class SettingsError(HpcdevError):
    """A setting, an argument or an input file is wrong, or does not fit this node."""


class NoDeviceError(HpcdevError):
    """There is no driver or no visible GPU: the case that `onNoDevice: cpu` covers."""


class BusyError(HpcdevError):
    """The GPUs exist, but too few of them can be had."""
