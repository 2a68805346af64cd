"""What every other package uses: errors, argument checks and the cache folder."""
