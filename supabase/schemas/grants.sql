-- Grants and row-level security for every object above. The rules are in core/access.sql.

select aether.apply_access_rules();
