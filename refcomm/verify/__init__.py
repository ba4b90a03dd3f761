"""The checks of REFCOMM_VERIFY, as far as they are the same for every way in."""
