"""Sessions in a PostgreSQL database. Only `url` can be imported without psycopg."""
