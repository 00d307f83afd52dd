-- JSON conversions.

-- Converts a JSON array to a text array.
create function aether.to_text_array(json_array_value jsonb) returns text[]
language plpgsql immutable strict set search_path = '' as $$
begin
    return array(select jsonb_array_elements_text(json_array_value));
end $$;
