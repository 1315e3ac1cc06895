declare
    tags text[];  -- It may have two dimensions, one for the rows. Null stands for all that the patterns can give.
    seen bigint;
begin
    -- Each expression that is reached adds to every write, so a plain UPDATE reaches few.
    if tg_level = 'ROW' then
        -- Counts the transaction's rows. A rollback to a savepoint takes the count back too.
        seen := 1 + coalesce(nullif(current_setting(%4$L, true), ''), '0')::bigint;
        if set_config(%4$L, seen::text, true)::bigint > {{max_rows}} + 1 then
            return null;
        end if;
    end if;

    -- Nothing is written in this block, so it takes no transaction id of its own.
    begin
        if tg_level = 'STATEMENT' and tg_op = 'UPDATE' then
            tags := array(
                select %1$s from old_rows r
                union all
                select %1$s from new_rows r
                limit 2 * {{max_rows}} + 1
            );
        elsif tg_level = 'ROW' then
            if seen <= {{max_rows}} then
                tags := (select %1$s from (select old.*) r where tg_op <> 'INSERT')
                    || (select %1$s from (select new.*) r where tg_op <> 'DELETE');
            end if;
        elsif tg_op = 'INSERT' then
            tags := array(select %1$s from new_rows r limit {{max_rows}} + 1);
        elsif tg_op = 'DELETE' then
            tags := array(select %1$s from old_rows r limit {{max_rows}} + 1);
        elsif current_setting('transaction_isolation') = 'read committed' and not row_security_active(tg_relid) then
            -- TRUNCATE has locked the table, and this sees every row that is about to go.
            execute 'select array(select unnest(' || %1$L || ') from ' || tg_relid::regclass || ' r limit $1)'
            into tags using {{max_rows}} * %2$s + 1;
        end if;
    exception when others then
        -- A column has been dropped or renamed, say. The write must stand all the same.
        tags := null;
        if tg_level = 'ROW' then
            -- After a change of a column's type, only this session's saved plan is wrong.
            begin
                execute 'select array(select unnest(' || %1$L || ') from (select ($1).* union all select ($2).*) r)'
                into tags using old, new;
            exception when others then
            end;
        end if;
    end;

    -- A few tags without a null are stored as they are. An array with a null does not contain itself.
    if (cardinality(tags) between 1 and 100 and tags @> tags) is not true then
        if tags is null or cardinality(tags) > {{max_rows}} * %2$s * (1 + (tg_op = 'UPDATE')::integer) then
            tags := null;
        else
            tags := array(select distinct tag from unnest(tags) tag where tag is not null);
        end if;
        if cardinality(tags) = 0 then
            return null;
        end if;
    end if;
    insert into {{schema}}.outbox (size, tags, patterns) values (coalesce(cardinality(tags), 1), tags, %3$L);

    -- The bound is checked about once in 997 tags. The clock is the dice, as random() may be seeded.
    if mod(date_part('microseconds', clock_timestamp())::integer, 997) < coalesce(cardinality(tags), 1) then
        perform {{schema}}.collapse();
    end if;

    -- NOTIFY makes commits take turns, so it is only for a feed that sleeps, and holds this lock.
    -- A writer that gets the lock keeps the feed awake until it has committed.
    if not pg_try_advisory_xact_lock_shared({{lock}}) then
        perform pg_notify('{{schema}}', '');
    end if;
    return null;
end
