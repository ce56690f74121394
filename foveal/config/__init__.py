"""Settings, and what a checkpoint's config files say."""
