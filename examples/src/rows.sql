-- Generated rows. Every second user is a test user, and one in ten has a coupon and a wish list.
CREATE TABLE users (id INTEGER PRIMARY KEY, tester INTEGER, quota INTEGER);
CREATE TABLE categories (id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, category INTEGER, price INTEGER, stock INTEGER);
CREATE TABLE orders (user INTEGER, product INTEGER, day INTEGER);
CREATE TABLE reviews (product INTEGER, stars INTEGER);
CREATE TABLE wishes (user INTEGER, product INTEGER);
CREATE TABLE coupons (user INTEGER, amount INTEGER);
CREATE TABLE credits (user INTEGER PRIMARY KEY, amount INTEGER CHECK (amount >= 0), last_taken INTEGER);

WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < :users)
INSERT INTO users SELECT id, id % 2, iif(id % 10 = 3, 50, 6000) FROM n;
INSERT INTO categories SELECT id, 'Category ' || id FROM users WHERE id <= 20;
INSERT INTO products
SELECT id, 'Product ' || id, 1 + id % 20, 100 + id * 37 % 9000, iif(id % 10 = 3, 50, 6000) FROM users WHERE id <= :products;
INSERT INTO orders SELECT 1 + id * 7919 % 5000, 1 + id * 31 % :products, id % 30 FROM users WHERE id <= 60000;
INSERT INTO reviews SELECT 1 + id % :products, 1 + id * id % 5 FROM users WHERE id <= 40000;
INSERT INTO coupons SELECT id, 500 FROM users WHERE id % 10 = 0 AND id <= 5000;
INSERT INTO credits SELECT id, 100000, 0 FROM users WHERE id <= 5000;
INSERT INTO wishes SELECT user, 7 FROM coupons;

CREATE INDEX wishes_by_user ON wishes (user);
CREATE INDEX orders_by_product ON orders (product);
CREATE INDEX orders_by_day ON orders (day);
CREATE INDEX orders_by_user ON orders (user);
CREATE INDEX reviews_by_product ON reviews (product);
CREATE INDEX coupons_by_user ON coupons (user);
