-- How people spell values. Each macro reads one text cell, and gives NULL if it does not fit.

-- trim() decodes every character, so it runs only on a cell that may need it.
CREATE MACRO trimmed(cell) AS
    CASE WHEN cell >= '!' AND cell < '~' AND NOT ends_with(cell, ' ')
        AND NOT ends_with(cell, chr(9)) AND NOT ends_with(cell, chr(160)) THEN cell
    ELSE nullif(trim(cell, ' ' || chr(9) || chr(160) || chr(65279)), '') END;

-- A long IN (...) would become a join, which is slower and may reorder the rows.
CREATE MACRO means_missing(cell) AS CASE WHEN strlen(cell) > 4 THEN false ELSE list_contains(
    ['na', 'n/a', '#n/a', 'nan', 'nat', '<na>', 'null', 'none', '\n', '-', '–', '—'], lower(cell)) END;

CREATE MACRO as_boolean(cell) AS
    CASE WHEN lower(cell) IN ('true', 'yes', 't', 'y', '1') THEN true
         WHEN lower(cell) IN ('false', 'no', 'f', 'n', '0') THEN false END;

-- Ids

CREATE MACRO may_be_damaged(id, max_bytes) AS
    strlen(id) > max_bytes OR contains(id, '.0') OR contains(id, '+');

-- JSON, Python's spelling of it, or PostgreSQL's {1,2}. Neither [deleted] nor a {GUID} is.
CREATE MACRO is_nested(id) AS
    regexp_full_match(id, '[\[{](\s*["''{].*|\d+|[^\[\]{}]*,[^\[\]{}]*)[\]}]');

CREATE MACRO means_no_user(id) AS lower(id) IN ('na', 'n/a', '#n/a', 'nan', '<na>', 'null', 'none',
    'nil', '\n', '-', '-1', 'undefined', 'unknown', 'anonymous', 'guest', '(not set)', '(null)',
    '#ref!', '#value!', '#name?', '#div/0!', '00000000-0000-0000-0000-000000000000');

CREATE MACRO is_rounded(id) AS regexp_full_match(id, '\d([.,]\d+)?[Ee]\+\d\d');

CREATE MACRO is_whole_number(id) AS
    regexp_full_match(id, '-?(0|[1-9]\d*)(\.0+)?') OR means_missing(id);

-- A float with more bits than its kind holds has lost digits, and is shown as rounded.
CREATE MACRO without_point_zero(id, bits) AS
    CASE WHEN NOT contains(id, '.0') THEN id
         WHEN try_cast(id AS DOUBLE) >= 2^bits THEN printf('%E', id::DOUBLE)
         ELSE split_part(id, '.', 1) END;

-- An order that was called off, or paid back in full.
CREATE MACRO is_void(status) AS regexp_full_match(lower(status),
    '(wc-|order.)?(cancell?ed|refunded|returned|voided|failed|trash)');

-- Numbers

CREATE MACRO plain_number(cell) AS
    CASE WHEN isfinite(try_cast(cell AS DOUBLE)) THEN try_cast(cell AS DOUBLE) END;

CREATE MACRO as_integer(cell) AS
    CASE WHEN regexp_full_match(cell, '-?(0|[1-9]\d*)') THEN try_cast(cell AS BIGINT) END;

CREATE MACRO is_long_integer(cell) AS strlen(cell) > 15 AND as_integer(cell) NOT NULL;

CREATE MACRO currency_code() AS '(USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|RON'
    || '|RUB|UAH|TRY|INR|KRW|SGD|HKD|TWD|THB|IDR|MYR|PHP|VND|BRL|MXN|ARS|CLP|COP|ZAR|NGN|EGP|AED'
    || '|SAR|ILS|[A-Z]{1,2}\$|kr\.?|zł|Kč|lei|Rs\.?)';

-- Without a currency or spaces between thousands, and with (5) and −5 as -5.
CREATE MACRO bare(cell) AS
    regexp_replace(regexp_replace(
        regexp_replace(replace(cell, '−', '-'),
            '^' || currency_code() || '\pZ+|^[A-Z]{1,2}\$|\pZ*\p{Sc}\pZ*|\pZ*'
                || currency_code() || '$', '', 'g'),
        '\b[\pZ''’](\d{3})', '\1', 'g'), '^\((\d*[.,][\d.,]+)\)$', '-\1');

CREATE MACRO with_point(cell) AS
    CASE WHEN regexp_full_match(bare(cell),
        '[-+]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([Ee][-+]?\d+)?')
    THEN plain_number(replace(bare(cell), ',', '')) END;

CREATE MACRO with_comma(cell) AS with_point(translate(cell, ',.', '.,'));

-- Ledgers write -5 as (5) or 5-.
CREATE MACRO with_leading_minus(cell) AS
    regexp_replace(cell, '^\((\d[\d.,]*)\)$|^(\d[\d.,]*)-$', '-\1\2');

CREATE MACRO any_number(cell) AS coalesce(plain_number(cell), with_point(cell), with_comma(cell));

-- Times

CREATE MACRO from_micros(micros) AS  -- From the year 69 to 9892.
    CASE WHEN micros BETWEEN -6e16 AND 25e16 THEN make_timestamp(micros::BIGINT) END;

-- The size of an epoch time gives its unit. Whole numbers stay exact.
CREATE MACRO from_epoch(n) AS
    CASE WHEN n BETWEEN 19000101 AND 21001231 THEN try_strptime(n::BIGINT::VARCHAR, '%Y%m%d')
         WHEN abs(n) < 100_000_000_000 THEN from_micros(n * 1_000_000)
         WHEN n BETWEEN 19e12 AND 21e12 THEN try_strptime(n::BIGINT::VARCHAR, '%Y%m%d%H%M%S')
         WHEN abs(n) < 100_000_000_000_000 THEN from_micros(n * 1000)
         WHEN abs(n) < 100_000_000_000_000_000 THEN from_micros(n)
         ELSE from_micros(n // 1000) END;

-- A spreadsheet counts days, and its fraction of one is only good to the millisecond.
CREATE MACRO from_serial(n) AS from_micros(round((n - 25_569) * 86_400e6, -3));

CREATE MACRO count_in(cell) AS plain_number(replace(cell, ',', '.'));

-- The years 1954 to 2064.
CREATE MACRO may_count_days(cell) AS count_in(cell) BETWEEN 2e4 AND 6e4;

-- %Y would take 24 for the year 24.
CREATE MACRO by_pattern(cell, pattern) AS
    CASE WHEN try_strptime(cell, pattern) >= '1000-01-01'
    THEN make_timestamp(epoch_us(try_strptime(cell, pattern))) END;

-- A cheap test that spares ISO and epoch times the regular expressions.
CREATE MACRO may_lead_with_day(cell) AS
    CASE WHEN cell LIKE '____-%' AND cell NOT LIKE '_-%' THEN false
    ELSE contains(cell, '/') OR contains(cell, '-') OR contains(cell, '.') END;

CREATE MACRO date_part_at(cell, place) AS
    try_cast(regexp_extract(cell, '^(\d\d?)[-/.] ?(\d\d?)[-/.] ?\d\d', place) AS INTEGER);

CREATE MACRO with_year_first(cell) AS try_strptime(
    replace(regexp_extract(cell, '^(\d\d[/.]\d\d?[/.]\d\d)(\D|$)', 1), '.', '/'), '%y/%m/%d');

-- 01-02-03 is left out: its year could come first.
CREATE MACRO date_pattern() AS '(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?\d{4}'
    || '|\d\d?[/.]\d\d?[/.]\d\d|\d\d?[- ][a-z]{3,9}[- ]\d\d(?:\d\d)?|[a-z]{3,9} \d\d?,? \d{4})'
    || '(?:(?:T|,?\pZ+)(\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?)\pZ*([ap]m)?'
    || ' ?(?:Z|UTC|GMT)?(?:([-+])(\d\d):?(\d\d)?(?: [a-z]{3,4})?)?)?$';

CREATE MACRO from_day(day, day_first) AS
    CASE WHEN regexp_matches(day, '^\d{4}') THEN try_strptime(day, '%Y %m %d')
         WHEN regexp_matches(day, '\pL') THEN try_strptime(day,
            ['%d %b %y', '%d %b %Y', '%d %B %y', '%d %B %Y', '%b %d %Y', '%B %d %Y'])
         WHEN day_first THEN try_strptime(day, ['%d %m %y', '%d %m %Y'])
         ELSE try_strptime(day, ['%m %d %y', '%m %d %Y']) END;

CREATE MACRO from_parts(part, day_first) AS
    from_day(regexp_replace(part.day, '[-/., ]+', ' ', 'g'), day_first)
    + try_cast(replace(coalesce(nullif(part.clock, ''), '0:00'), ',', '.') AS TIME)::VARCHAR::INTERVAL
    + to_hours(CASE WHEN lower(part.half) = 'am' AND part.clock LIKE '12:%' THEN -12
        WHEN lower(part.half) = 'pm' AND NOT regexp_matches(part.clock, '^(1[2-9]|2\d)') THEN 12
        ELSE 0 END)
    - to_minutes((part.sign || '1')::INTEGER
        * (('0' || part.hours)::INTEGER * 60 + ('0' || part.minutes)::INTEGER));

-- The first cases are the quick ways. A bare cast would ignore PM and zones, and misread 02-04-24.
CREATE MACRO as_time(cell, day_first) AS
    CASE WHEN cell LIKE '____-__-_____:__:__' THEN try_cast(cell AS TIMESTAMP)
         WHEN NOT contains(cell, '.') AND try_cast(cell AS BIGINT) NOT NULL
            THEN from_epoch(try_cast(cell AS BIGINT))
         WHEN regexp_full_match(cell, '\d{4}-\d\d-\d\d([ T][\d:.]+(Z|\+00|\+00:00| UTC)?)?')
            THEN try_cast(cell AS TIMESTAMP)
         WHEN regexp_full_match(cell, '\d+[.,]\d+')
            THEN from_epoch(try_cast(replace(cell, ',', '.') AS DECIMAL(30, 6)))
         ELSE [from_parts(part, day_first) FOR part IN [regexp_extract(cell, date_pattern(),
            ['day', 'clock', 'half', 'sign', 'hours', 'minutes'])]][1] END;

CREATE MACRO is_clock(cell) AS regexp_matches(cell, '^\d\d?:\d\d');

-- pandas gives a date the clock time of midnight. A "time" column may hold the date as well.
CREATE MACRO at_clock(day, clock) AS
    CASE WHEN is_clock(clock) THEN replace(day, ' 00:00:00', '') || ' ' || clock
         WHEN regexp_matches(clock, date_pattern()) THEN clock
         ELSE day END;

-- Lists: JSON, a Python list as pandas writes it, PostgreSQL's {a,b}, or a|b.

CREATE MACRO bracketed(cell) AS
    CASE WHEN cell LIKE '[%]' AND json_valid(cell) THEN cell::JSON ->> '$[*]'
         WHEN cell LIKE '[''%]' OR cell LIKE '["%]' THEN try_cast(cell AS VARCHAR[])
         WHEN cell LIKE '{%}'
            AND regexp_full_match(cell, '\{((("(\\.|[^"\\])*"|[^\s{}",]+),?)*)\}')
            AND NOT regexp_matches(cell, '":|^\{[\w-]{36}\}$')
            THEN [regexp_replace(regexp_replace(entry, '^"(.*)"$', '\1'), '\\(.)', '\1', 'g')
                FOR entry IN regexp_extract_all(cell[2:-2], '"(\\.|[^"\\])*"|[^,]+')
                IF entry != 'NULL'] END;

CREATE MACRO as_list(cell) AS nullif(
    [trimmed(entry) FOR entry IN coalesce(bracketed(cell), string_split(cell, '|'))
        IF trimmed(entry) NOT NULL AND NOT means_missing(cell)], []);

-- A code is digits that a number would damage: 007, +4420..., or more than a double holds.
CREATE MACRO kind_of(cell) AS
    CASE WHEN lower(cell) IN ('true', 'false', 'yes', 'no') THEN 'boolean'
         WHEN bracketed(cell) NOT NULL THEN 'list'
         WHEN regexp_matches(cell, '\pL{10}|^\D*$') THEN 'text'
         WHEN regexp_full_match(cell, '0\d+|\+\d{8,}|\d{16,}') THEN 'code'
         WHEN coalesce(with_point(cell), with_comma(cell)) NOT NULL THEN 'number'
         WHEN regexp_matches(cell, date_pattern()) THEN 'time'
         ELSE 'text' END;
