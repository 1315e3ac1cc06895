-- The patterns of each watched table. It fails if the role lacks a right that the feed needs.
select from {{schema}}.outbox where false for update;
delete from {{schema}}.outbox where false;
update {{schema}}.state set holder = holder where false;
select coalesce(json_object_agg(name, patterns), '{}') from {{schema}}.watched
