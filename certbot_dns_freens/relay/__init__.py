"""The relay. Each protocol only translates; `decision` decides."""
