"""Methods that train or correct a head so that it does not rely on a shortcut."""
