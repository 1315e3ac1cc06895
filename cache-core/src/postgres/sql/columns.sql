-- The columns of a table, or null if there is none. It finds the table as install.sql does.
select to_json((
    select array(select attname from pg_attribute where attrelid = pg_class.oid and attnum > 0)
    from pg_class
    where relkind in ('r', 'p') and oid = coalesce(
        to_regclass(quote_ident({{table}})),
        to_regclass(
            quote_ident(substring({{table}} from '^([^.]+)[.].')) || '.'
            || quote_ident(substring({{table}} from '^[^.]+[.](.+)'))
        )
    )
))
