"""All that lives in Redis: blobs, jobs, builds and the queue. `store.connection.open_store` is the way in."""
