"""Programs that use Shardforge. Each runs on its own."""
