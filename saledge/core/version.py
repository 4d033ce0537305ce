"""The release number. Packages import it from here, since `saledge` itself imports them."""

__version__ = "0.1.0"
