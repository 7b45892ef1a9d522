"""The origins that `sync` reads for the user."""
