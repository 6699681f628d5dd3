-- An administrator may have made the schema, for a role that is not allowed to.
DO $$ BEGIN
  IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'a2a_gateway') THEN
    CREATE SCHEMA a2a_gateway;
  END IF;
END $$;

CREATE TABLE a2a_gateway.migrations (
  version integer PRIMARY KEY,
  applied timestamptz NOT NULL DEFAULT now()
);

-- The keys of all bodies and secrets, each encrypted with the operator's secret key.
CREATE TABLE a2a_gateway.data_keys (id integer PRIMARY KEY, encrypted bytea NOT NULL);

CREATE TABLE a2a_gateway.secrets (name text COLLATE "C" PRIMARY KEY, encrypted bytea NOT NULL);

-- Keys sort by their bytes, and times are milliseconds since 1970.
CREATE TABLE a2a_gateway.items (
  write_id bigint NOT NULL,
  expires bigint,
  due_at bigint,
  list_until bigint,
  format integer NOT NULL,
  pk text COLLATE "C",
  sk text COLLATE "C",
  due_shard text COLLATE "C",
  list_owner text COLLATE "C",
  list_order text COLLATE "C",
  list_state text COLLATE "C",
  list_context text COLLATE "C",
  list_agent text COLLATE "C",
  body bytea NOT NULL,
  PRIMARY KEY (pk, sk)
) WITH (
  toast_tuple_target = 8160,
  -- Each task leaves dead entries in the indexes, which a count of unfinished tasks walks over.
  autovacuum_vacuum_scale_factor = 0.02,
  autovacuum_vacuum_insert_scale_factor = 0.02
);
-- What is encrypted does not compress.
ALTER TABLE a2a_gateway.items ALTER body SET STORAGE EXTERNAL;
CREATE INDEX items_expiry ON a2a_gateway.items (expires) WHERE expires IS NOT NULL;
CREATE INDEX items_due ON a2a_gateway.items (due_shard, due_at) WHERE due_shard IS NOT NULL;
CREATE INDEX items_list ON a2a_gateway.items (list_owner, list_order)
  INCLUDE (list_until, list_state, list_agent) WHERE list_owner IS NOT NULL;
CREATE INDEX items_context ON a2a_gateway.items (list_context, list_order)
  WHERE list_context IS NOT NULL;

-- A rate window, or the size of a set.
CREATE TABLE a2a_gateway.counters (
  pk text COLLATE "C",
  sk text COLLATE "C",
  total bigint NOT NULL,
  marks jsonb NOT NULL DEFAULT '{}',
  PRIMARY KEY (pk, sk)
) WITH (fillfactor = 20);

CREATE TABLE a2a_gateway.members (
  pk text COLLATE "C",
  sk text COLLATE "C",
  member text COLLATE "C",
  PRIMARY KEY (pk, sk, member),
  FOREIGN KEY (pk, sk) REFERENCES a2a_gateway.counters ON DELETE CASCADE
);

-- Jobs from commands and from servers that are stopping. Any server takes them.
CREATE TABLE a2a_gateway.jobs (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, job text NOT NULL);

-- A function keeps its plans. Without enable_seqscan = off, one that was made for an empty table
-- would scan it through the first burst.

CREATE TYPE a2a_gateway.item AS (sk text, format integer, write_id bigint, expires bigint, body bytea);

CREATE FUNCTION a2a_gateway.read_item(_pk text, _sk text) RETURNS SETOF a2a_gateway.item
LANGUAGE plpgsql STABLE SET enable_seqscan = off AS $$ BEGIN
  RETURN QUERY SELECT sk, format, write_id, expires, body FROM a2a_gateway.items
    WHERE pk = _pk AND sk = _sk;
END $$;

-- With a limit, it also ends at the item that passes a megabyte.
CREATE FUNCTION a2a_gateway.read_range(_pk text, _from text, _to text, _backward boolean, _limit bigint)
RETURNS SETOF a2a_gateway.item
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  items refcursor;
  item a2a_gateway.item;
  bytes bigint = 0;
BEGIN
  IF _backward THEN
    OPEN items FOR SELECT sk, format, write_id, expires, body FROM a2a_gateway.items
      WHERE pk = _pk AND sk BETWEEN _from AND _to ORDER BY sk DESC LIMIT _limit;
  ELSE
    OPEN items FOR SELECT sk, format, write_id, expires, body FROM a2a_gateway.items
      WHERE pk = _pk AND sk BETWEEN _from AND _to ORDER BY sk LIMIT _limit;
  END IF;
  WHILE _limit IS NULL OR bytes < 1048576 LOOP
    FETCH items INTO item;
    EXIT WHEN NOT FOUND;
    RETURN NEXT item;
    bytes = bytes + octet_length(item.body);
  END LOOP;
  CLOSE items;
END $$;

-- Each array has one element for each write, and a write without a body is a delete. If a condition
-- does not hold, it writes nothing and returns false.
CREATE FUNCTION a2a_gateway.write_items(
  _pk text[], _sk text[], _if_absent boolean[], _if_write_id bigint[],
  _format integer[], _write_id bigint[], _body bytea[], _expires bigint[],
  _due_shard text[], _due_at bigint[], _list_owner text[], _list_order text[], _list_until bigint[],
  _list_state text[], _list_context text[], _list_agent text[]
) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  item a2a_gateway.items;
BEGIN
  FOR i IN 1 .. cardinality(_pk) LOOP
    item = (
      _write_id[i], _expires[i], _due_at[i], _list_until[i], _format[i], _pk[i], _sk[i], _due_shard[i],
      _list_owner[i], _list_order[i], _list_state[i], _list_context[i], _list_agent[i], _body[i]
    );
    IF item.body IS NULL THEN
      DELETE FROM a2a_gateway.items WHERE pk = item.pk AND sk = item.sk
        AND write_id = coalesce(_if_write_id[i], write_id);
      IF (FOUND AND _if_absent[i]) OR (NOT FOUND AND _if_write_id[i] IS NOT NULL) THEN
        RAISE unique_violation;
      END IF;
      DELETE FROM a2a_gateway.counters WHERE pk = item.pk AND sk = item.sk;
    ELSIF _if_absent[i] THEN
      INSERT INTO a2a_gateway.items VALUES (item.*);
    ELSE
      LOOP
        UPDATE a2a_gateway.items SET
          write_id = item.write_id, expires = item.expires, format = item.format, body = item.body,
          due_shard = item.due_shard, due_at = item.due_at,
          list_owner = item.list_owner, list_order = item.list_order, list_until = item.list_until,
          list_state = item.list_state, list_context = item.list_context, list_agent = item.list_agent
          WHERE pk = item.pk AND sk = item.sk AND write_id = coalesce(_if_write_id[i], write_id);
        EXIT WHEN FOUND;
        IF _if_write_id[i] IS NOT NULL THEN
          RAISE unique_violation;
        END IF;
        INSERT INTO a2a_gateway.items VALUES (item.*) ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
      END LOOP;
    END IF;
  END LOOP;
  RETURN true;
EXCEPTION WHEN unique_violation THEN
  RETURN false;
END $$;

CREATE FUNCTION a2a_gateway.read_due(_shard text, _until bigint) RETURNS TABLE (pk text, sk text, at bigint)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off AS $$ BEGIN
  RETURN QUERY SELECT i.pk, i.sk, due_at FROM a2a_gateway.items i
    WHERE due_shard = _shard AND due_at <= _until ORDER BY due_at;
END $$;

-- The two functions after this one are planned anew for each call, with its text in place, and so only
-- for the labels that are given.
CREATE FUNCTION a2a_gateway.listings(
  _owner text, _from text, _to text, _now bigint, _state text, _context text, _agent text
) RETURNS TABLE (list_order text) LANGUAGE sql STABLE AS $$
  SELECT list_order FROM a2a_gateway.items
    WHERE list_owner = _owner AND list_order BETWEEN _from AND _to AND list_until > _now
      AND (_state IS NULL OR list_state = _state)
      AND (_context IS NULL OR list_context = _context)
      AND (_agent IS NULL OR list_agent = _agent)
$$;

CREATE FUNCTION a2a_gateway.search_listings(
  _owner text, _from text, _to text, _now bigint, _state text, _context text, _agent text, _limit bigint
) RETURNS SETOF text
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_custom_plan AS $$ BEGIN
  RETURN QUERY SELECT * FROM a2a_gateway.listings(_owner, _from, _to, _now, _state, _context, _agent)
    ORDER BY 1 DESC LIMIT _limit;
END $$;

CREATE FUNCTION a2a_gateway.count_listings(
  _owner text, _from text, _to text, _now bigint, _state text, _context text, _agent text
) RETURNS bigint
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_custom_plan AS $$ BEGIN
  RETURN count(*) FROM a2a_gateway.listings(_owner, _from, _to, _now, _state, _context, _agent);
END $$;

-- All of a peer's calls lock one counter, so its commits do not wait for the disk. Whatever is stored
-- because of a count commits later, and takes the count to the disk with it.
CREATE FUNCTION a2a_gateway.skip_flush() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
  PERFORM set_config('synchronous_commit', 'off', true);
END $$;

CREATE FUNCTION a2a_gateway.update_window(
  _pk text, _sk text, _calls bigint, _max_total bigint, _second text, _spent text[],
  OUT is_added boolean, OUT new_total bigint, OUT new_marks text
) LANGUAGE plpgsql SET enable_seqscan = off AS $$ BEGIN
  PERFORM a2a_gateway.skip_flush();
  INSERT INTO a2a_gateway.counters AS old VALUES (_pk, _sk, _calls, jsonb_build_object(_second, _calls))
    ON CONFLICT (pk, sk) DO UPDATE SET
      total = old.total + _calls,
      marks = (old.marks - _spent) || jsonb_build_object(_second, old.total + _calls)
    WHERE old.total <= _max_total
    RETURNING total, marks INTO new_total, new_marks;
  is_added = FOUND;
  IF NOT is_added THEN
    SELECT total, marks INTO new_total, new_marks FROM a2a_gateway.counters WHERE pk = _pk AND sk = _sk;
  END IF;
END $$;

-- Returns the members if there is no room, and otherwise null.
CREATE FUNCTION a2a_gateway.add_member(_pk text, _sk text, _member text, _capacity bigint) RETURNS text[]
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  size bigint;
BEGIN
  IF EXISTS (SELECT FROM a2a_gateway.members WHERE pk = _pk AND sk = _sk AND member = _member) THEN
    RETURN NULL;
  END IF;
  PERFORM a2a_gateway.skip_flush();
  INSERT INTO a2a_gateway.counters AS old SELECT _pk, _sk, 1 WHERE _capacity > 0
    ON CONFLICT (pk, sk) DO UPDATE SET total = old.total + 1 WHERE old.total < _capacity
    RETURNING total INTO size;
  IF size IS NULL THEN
    RETURN ARRAY(SELECT member FROM a2a_gateway.members WHERE pk = _pk AND sk = _sk);
  END IF;
  INSERT INTO a2a_gateway.members VALUES (_pk, _sk, _member);
  RETURN NULL;
END $$;

CREATE FUNCTION a2a_gateway.remove_members(_pk text, _sk text, _members text[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
  removed bigint;
BEGIN
  PERFORM a2a_gateway.skip_flush();
  PERFORM FROM a2a_gateway.counters WHERE pk = _pk AND sk = _sk FOR NO KEY UPDATE;
  DELETE FROM a2a_gateway.members WHERE pk = _pk AND sk = _sk AND member = ANY (_members);
  GET DIAGNOSTICS removed = ROW_COUNT;
  UPDATE a2a_gateway.counters SET total = total - removed WHERE pk = _pk AND sk = _sk;
END $$;

-- A transaction that notifies holds one lock of the whole server while it commits, so no write does.
CREATE FUNCTION a2a_gateway.notify(_payloads text[]) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
  PERFORM a2a_gateway.skip_flush();
  PERFORM pg_notify('a2a_gateway', payload) FROM unnest(_payloads) payload;
END $$;

-- Only what has expired by both clocks, so that one wrong clock deletes nothing.
CREATE FUNCTION a2a_gateway.delete_expired(_now bigint, _limit bigint) RETURNS bigint
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
  before bigint = least(_now, extract(epoch FROM now()) * 1000);
  deleted bigint;
BEGIN
  DELETE FROM a2a_gateway.items WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM a2a_gateway.items WHERE expires < before ORDER BY expires LIMIT _limit
      FOR UPDATE SKIP LOCKED
  ));
  GET DIAGNOSTICS deleted = ROW_COUNT;
  RETURN deleted;
END $$;
